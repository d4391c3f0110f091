"""Secure aggregation among three sites."""

import contextlib
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from scipy import stats

import jepaflow
from jepaflow.cli.evaluate import evaluate
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.audit.audit import audit
from jepaflow.tasks.evaluation.candidate import candidate_of
from jepaflow.tasks.evaluation.head_validation import validate_heads
from jepaflow.tasks.federation.attempts import ask_site, round_requests
from jepaflow.tasks.federation.rounds import open_journal
from jepaflow.tasks.remote.keys import peer_key_text
from jepaflow.tasks.remote.transport import SiteFolder, _Files
from jepaflow.tasks.run.journal import read_journal
from jepaflow.tasks.sharding.store import Store

SECURE = {"federation.secure": True}


def pinning(three, **settings):
    return lambda name: {"secure": {"peers": three.peers(name)} | settings}


def weights(folder):
    return Store(str(folder.store)).get(read_journal(folder)[-1].result).tensors


@pytest.mark.parametrize(
    ("key", "value"),
    [("aggregator", "median"), ("compression", "topk"), ("fraction", 0.9), ("screening.updates", True)],
)
def test_what_needs_single_updates_is_refused_by_name(three, key, value):
    with pytest.raises(InputError, match=f"{key}: .* cannot work with federation.secure"):
        three.config(SECURE | {f"federation.{key}": value})


def test_it_takes_three_remote_sites(three):
    with pytest.raises(InputError, match="3 sites or more"):
        three.config(SECURE | {"federation.sites": 2})
    with pytest.raises(InputError, match="is for remote sites"):
        three.config(SECURE, remote=False)


def test_a_round_gives_the_plain_mean_and_its_masks_are_used_once(three):
    with three.all_serving(pinning(three, required=False)):
        with three.opened(three.config({"federation.screening.enabled": False})) as (plain, run, executor):
            expected = three.round(plain, run, executor)
        with three.opened(three.config(SECURE)) as (secure, masked_run, executor):
            record = three.round(secure, masked_run, executor)
            request = round_requests(secure, masked_run, read_journal(secure))[0][0].model_copy(
                update={"nonce": "0" * 32}
            )
            first, second = (ask_site(executor, request, masked_run.config.federation, "north") for _ in range(2))
    assert masked_run.data.spec == run.data.spec
    torch.testing.assert_close(weights(secure), weights(plain), rtol=0, atol=1e-6)
    assert record.metrics["loss"] == pytest.approx(expected.metrics["loss"], rel=0.1)
    assert [entry.reply.metrics for entry in record.entries] == [{}] * 3 and not secure.trace(0, 1).exists()
    assert record.entries[0].bytes_up < 2.2 * expected.entries[0].bytes_up
    assert first.update and "only once with each nonce" in second.failure.evidence
    results = {check.subject: check.result for check in audit(secure).checks}
    assert (results["aggregate"], results["single updates"]) == ("intact", "skipped")


def test_a_self_trained_head_is_the_plain_one_also_where_a_site_has_no_labels(three):
    for name in ("north", "south"):
        files = [
            path for folder in sorted((three.folder / name).glob("digit-*")) for path in sorted(folder.iterdir())[:6]
        ]
        rows = [f"{path.parent.name}/{path.name},{path.parent.name}" for path in files]
        (three.folder / f"{name}.csv").write_text("\n".join(["name,label", *rows]))

    def few_labels(name):
        data = {"source": name, "labels": "none" if name == "east" else f"{name}.csv"}
        return pinning(three, required=False)(name) | {"data": data, "limits": {"fewest_samples": 2}}

    def head(changes):
        with three.opened(three.config(changes | {"data.holdout": 0.1})) as (folder, run, executor):
            record = read_journal(folder)[0]
            model = candidate_of(folder, run, record).model_copy(update={"weights": record.result})
            return validate_heads([(model, run.data)], str(folder.scratch), 1, executor)[0]["label"]

    with three.all_serving(few_labels):
        plain, secure = head({}), head(SECURE)
    assert secure.alternatives == pytest.approx(plain.alternatives) and len(secure.alternatives) == 1
    assert secure.recalls() == plain.recalls() and not secure.sites
    np.testing.assert_allclose(secure.head.weight, plain.head.weight, atol=0.02 * np.abs(plain.head.weight).max())


def test_a_plain_run_a_missing_peer_and_a_swapped_key_are_refused(three):
    stranger = peer_key_text(Ed25519PrivateKey.generate())

    def refused(secure, changes, why):
        with three.all_serving(secure), pytest.raises(InputError, match=why), three.opened(three.config(changes)):
            pass

    refused(pinning(three), {}, "demands secure aggregation")
    refused(lambda name: {}, SECURE, "pins no peers")
    refused(lambda name: {"secure": {"peers": three.peers(name) | {"west": stranger}}}, SECURE, "exactly these sites")
    swapped = {"north": {"east": stranger}}
    refused(
        lambda name: {"secure": {"peers": three.peers(name) | swapped.get(name, {})}},
        SECURE,
        "north against south, east",
    )


def test_a_round_that_is_offered_again_to_a_smaller_roster_is_refused(three, monkeypatch):
    """The difference of the two totals would be the update of the site that was left out."""
    with three.all_serving(pinning(three)), three.opened(three.config(SECURE)) as (folder, run, executor):
        request = round_requests(folder, run, read_journal(folder))[0][0]
        whole = ask_site(executor, request.model_copy(update={"nonce": "1" * 32}), run.config.federation, "north")
        monkeypatch.setattr(executor, "_roster", ("north", "south"))
        fewer = ask_site(executor, request.model_copy(update={"nonce": "2" * 32}), run.config.federation, "north")
    assert whole.update and not fewer.update
    assert "exactly these sites, which its config pins: east, north, south" in fewer.failure.evidence


@pytest.mark.slow
def test_a_site_that_is_killed_in_a_round_pauses_the_run_which_resumes_to_the_same_weights(three):
    config = three.config(SECURE | {"runner.patience": 4, "federation.retries": 0, "train.steps": 480})
    settings = pinning(three)
    with three.all_serving(settings), three.opened(config) as (unbroken, run, executor):
        three.round(unbroken, run, executor), three.round(unbroken, run, executor)
    with contextlib.ExitStack() as stack:
        east = stack.enter_context(three.site_process("east", **settings("east")))
        for name in ("north", "south"):
            stack.enter_context(three.serving(name, **settings(name)))
        folder, run, executor = stack.enter_context(three.opened(config))
        three.round(folder, run, executor)
        second = stack.enter_context(ThreadPoolExecutor()).submit(three.round, folder, run, executor)
        at_east = Workspace.current().path / "sites/east/runs" / folder.id
        while not (second.done() or any(at_east.glob("store/**/manifest.json"))):  # the weights that it trains from
            time.sleep(0.005)
        east.kill()
        assert (second.result().outcome, second.result().verdict.reason) == ("stopped", "no_quorum")
        stack.enter_context(three.site_process("east", **settings("east")))
        open_journal(folder, run)
        assert three.round(folder, run, executor).weights_hash == read_journal(unbroken)[-1].weights_hash


@pytest.mark.slow
def test_whole_runs_leave_only_noise_in_the_store_and_reach_the_plain_result(three, monkeypatch):
    with three.all_serving(pinning(three, required=False)):
        plain = three.run({"name": "plain", "federation.screening.updates": False})
    tensors, messages, send, write = [], [], SiteFolder.send, _Files.write

    def sent(folder, request, store, ref, **form):
        if folder.url.endswith("/sites/north"):
            tensors.extend(store.get(ref).tensors.values())
        send(folder, request, store, ref, **form)

    def written(files, contents):
        if files._root.name == "north":
            messages.extend(text for path, text in contents.items() if re.fullmatch(r"answers/\w+", path) and text)
        write(files, contents)

    monkeypatch.setattr(SiteFolder, "send", sent)
    monkeypatch.setattr(_Files, "write", written)
    shared = {"south": {"share": ["scores", "traces"]}}
    with three.all_serving(lambda name: {"secure": {"peers": three.peers(name)} | shared.get(name, {})}):
        secure = three.run(SECURE | {"name": "secure", "verification.every": 2})
        again = three.run(SECURE | {"name": "secure", "seed": 1})

    assert secure.status == plain.status == "promoted", secure.reason
    assert secure.heads[0]["value"] == pytest.approx(plain.heads[0]["value"], abs=0.02)
    assert secure.heads[0]["n"] == plain.heads[0]["n"]
    assert secure.spectral["rankme"] == pytest.approx(plain.spectral["rankme"], rel=0.05)
    assert again.champion["gain"]["samples"] == secure.heads[0]["n"] and 0 < again.champion["cka"] < 1
    assert jepaflow.load(secure.model_uri).predict(three.folder / "east")["unfamiliar"].mean() < 0.1
    assert evaluate(secure.model_uri, data=[str(three.folder / "east")]).data["registered_heads"][0]["value"] > 0.9
    assert [site["uses"] is not None for site in secure.sites] == [False, True, False]
    assert (Workspace.current().path / "sites/north/models/secure/1/report.html").exists()

    assert {tensor.dtype for tensor in tensors} == {torch.int64}
    words = np.concatenate([tensor.numpy().ravel() for tensor in tensors])
    assert len(np.unique(words)) == len(words) > 100_000
    for byte in words.view(np.uint8).reshape(-1, 8).T:
        assert stats.chisquare(np.bincount(byte, minlength=256)).pvalue > 1e-7
    for response in (json.loads(text.partition(b"\n")[2]) for text in messages):
        prepared, trained, delivered = (response[key] or {} for key in ("prepared", "trained", "delivered"))
        assert not (prepared.get("sums") or prepared.get("site", {}).get("profile") or prepared.get("own"))
        assert not (trained.get("metrics") or trained.get("trace") or any(delivered.values()))
