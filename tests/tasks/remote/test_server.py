"""A site's end: orders are put in its mailbox by hand."""

import json
import time
import uuid

import pytest

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.federation.attempts import site_request
from jepaflow.tasks.remote.calls import remote_call
from jepaflow.tasks.remote.keys import public_text
from jepaflow.tasks.remote.protocol import Measure, Request, Response, Work, signed, verified
from jepaflow.tasks.remote.server import Server
from jepaflow.tasks.remote.transport import SiteFolder, shared_store
from jepaflow.tasks.run.journal import read_journal
from jepaflow.tasks.sharding.store import Store

SHELF = "0" * 32


@pytest.fixture(scope="module")
def first_round(study):
    with study.serving("north"), study.serving("south"), study.opened(study.config()) as (folder, _, _):
        call = remote_call("train", site_request(folder, read_journal(folder), 0))
    Store(str(folder.store)).copy(call.work.weights, shared_store(study.url, SHELF))
    return call.work


@pytest.fixture
def work(first_round):
    return first_round.model_copy(update={"run": uuid.uuid4().hex})


def request_for(study, work, **changes):
    fields = {"id": uuid.uuid4().hex, "to": public_text(study.keys["north"]), "issued": time.time(), "shelf": SHELF}
    return Request(**fields, patience=60, deadline=None, work=work).model_copy(update=changes)


def until(condition):
    give_up = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < give_up
        time.sleep(0.02)
    return value


def post(study, order, key=None, name=None):
    site_folder, name = SiteFolder(study.url, "north"), name or order.id
    site_folder.write(f"orders/{name}", signed(order, key or study.coordinator))

    def final():
        content = site_folder.read(f"answers/{name}")
        answer = content and verified(content, Response, public_text(study.keys["north"]))
        return answer and answer.final and answer

    answer = until(final)
    site_folder.remove([f"orders/{name}"])
    return answer


def refusal(answer):
    assert answer.failure and answer.failure.reason == "refused"
    return answer.failure.evidence


def test_only_a_request_that_the_coordinator_signed_for_this_site_is_done(study, work):
    with study.serving("north") as server:
        assert "not signed" in refusal(post(study, request_for(study, work), key=study.keys["south"]))
        assert "another key" in refusal(post(study, request_for(study, work, to=public_text(study.keys["south"]))))
        assert "copied" in refusal(post(study, request_for(study, work), name="f" * 32))
        assert server.answered == 0
        assert post(study, request_for(study, work)).trained.update


def test_a_request_is_done_once_even_after_a_restart_and_never_after_a_later_one(study, work, capsys):
    withdrawn, done = request_for(study, work), request_for(study, work.model_copy(update={"round": 2}))
    with study.serving("north"):
        sent = post(study, done).trained.update
        until(lambda: SiteFolder(study.url, "north").paths() == ["answers/serving"])
    ledger = Workspace.current().path / "sites" / "north" / "orders.jsonl"
    assert json.loads(ledger.read_text().splitlines()[-1])["sent"] == sent
    with ledger.open("a") as file:
        file.write('{"format":1,"ti')
    with study.serving("north") as server:
        SiteFolder(study.url, "north").write(f"orders/{done.id}", signed(done, study.coordinator))
        assert "later request" in refusal(post(study, withdrawn))
        assert server.answered == 1
    SiteFolder(study.url, "north").remove([f"orders/{done.id}"])
    assert f"Ignored request {done.id}" in capsys.readouterr().err
    assert json.loads(ledger.read_text().splitlines()[-1])["order"] == withdrawn.id


def test_signed_requests_for_code_or_paths_are_refused(study, work, tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    asked = {
        "model.encoder": f"{tmp_path}/mine:Net",
        "model.objective": ["lejepa"],
        "train.optimizer": str(tmp_path / "mine.py"),
        "data.source": str(tmp_path),
        "sharding.store": f"file://{tmp_path}",
        "train.lr": "fast",
    }
    with study.serving("north"):
        for key, value in asked.items():
            changed = work.model_copy(update={"settings": work.settings | {key: value}})
            assert key in refusal(post(study, request_for(study, changed)))
        for key in ("run", "data", "weights"):
            assert "cannot be read" in refusal(post(study, request_for(study, work.model_copy(update={key: "../x"}))))
    assert [path.name for path in tmp_path.iterdir()] == ["mine.py"]


def test_the_sites_limits_hold_whatever_it_is_asked(study, work):
    measure = Measure(samples=1, **work.model_dump(include=set(Work.model_fields)))
    with study.serving("north", limits={"fewest_samples": 25}):
        short = work.model_copy(update={"steps": 1})
        assert "too few samples in this round" in refusal(post(study, request_for(study, short)))
        order = request_for(study, measure)
        SiteFolder(study.url, "north").write(f"orders/{order.id}", signed(order, study.coordinator))
        outputs = Store(f"{study.url}/sites/north/answers/{order.id}.out")
        assert outputs.get(until(outputs.refs)[0]).tensors["spectral.clean.count"] == 25
        SiteFolder(study.url, "north").remove([f"orders/{order.id}"])
    with study.serving("north", limits={"fewest_samples": 180}):
        assert "too few samples held out" in refusal(post(study, request_for(study, measure)))
    Store(str(Workspace.current().path / "sites" / "north" / "fetched")).clear()
    with study.serving("north", limits={"model_megabytes": 0.001}):
        assert "limits.model_megabytes" in refusal(post(study, request_for(study, work)))


def test_a_site_is_served_once(study, work):
    with study.serving("north"):
        post(study, request_for(study, work))
        with pytest.raises(InputError, match="served already"):
            Server(study.site("north"), study.keys["north"], None).serve()
