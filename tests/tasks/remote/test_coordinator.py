"""The coordinator's end, against real sites in this process."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from jepaflow.configs.evaluation import VerificationConfig
from jepaflow.configs.loading import load_config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.audit.audit import audit
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.candidate import candidate_of
from jepaflow.tasks.evaluation.cross_validation import cross_validate
from jepaflow.tasks.evaluation.evaluate import evaluation_requests, merge_evaluation
from jepaflow.tasks.evaluation.frozen_features import prepare_frozen
from jepaflow.tasks.evaluation.head_sums import Labelled, feature_sets
from jepaflow.tasks.evaluation.head_validation import declared_first
from jepaflow.tasks.evaluation.label_sources import InMemory
from jepaflow.tasks.evaluation.novelty import features_of, fit_detector, unfamiliar_at_sites
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.probes import probe_at_sites
from jepaflow.tasks.evaluation.site import Sums
from jepaflow.tasks.federation.attempts import site_request
from jepaflow.tasks.federation.findings import training_findings
from jepaflow.tasks.federation.planning import plan_run
from jepaflow.tasks.registry.initial_weights import resolve_init
from jepaflow.tasks.remote import server
from jepaflow.tasks.remote.coordinator import RemoteExecutor
from jepaflow.tasks.remote.keys import public_text
from jepaflow.tasks.remote.protocol import Response, signed
from jepaflow.tasks.remote.transport import SiteFolder
from jepaflow.tasks.run.executor import SiteFailure, ask_each
from jepaflow.tasks.run.journal import SiteReply, read_journal
from jepaflow.tasks.run.preparation import prepare_run
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.verification.champion import ComparedModel, compare_with_champion

CHANGES = {"federation.compression": "topk", "federation.proximal": 0.01, "federation.retries": 0, "seed": 3}


@pytest.fixture(scope="module")
def local(study):
    with study.opened(study.config(CHANGES, remote=False)) as opened:
        study.round(*opened)
        study.round(*opened)
        yield opened


@pytest.fixture(scope="module")
def remote(study):
    """Each round is served by new servers, so their private state has outlived a restart."""
    with contextlib.ExitStack() as stack:
        with study.serving("north"), study.serving("south"):
            opened = stack.enter_context(study.opened(study.config(CHANGES)))
            study.round(*opened)
        with study.serving("north"), study.serving("south"):
            study.round(*opened)
        yield opened


@pytest.fixture
def served(study, remote):
    with study.serving("north"), study.serving("south"):
        yield remote


def last_model(folder, run):
    return candidate_of(folder, run, read_journal(folder)[-1])


def test_remote_sites_train_to_the_weights_of_local_ones(local, remote):
    here, there = ([record.weights_hash for record in read_journal(folder)] for folder, *_ in (local, remote))
    assert here == there and len(set(here)) == 3
    assert local[1].data.spec == remote[1].data.spec
    assert not audit(remote[0]).altered


def test_the_coordinator_learns_no_path_no_name_and_no_rare_class(study, local, remote):
    assert "rare-illness" in local[1].data.targets[0].classes
    assert remote[1].data.targets[0].classes == ("digit-0", "digit-1", "digit-2", "digit-3")
    known = b"".join(path.read_bytes() for path in remote[0].path.rglob("*") if path.is_file())
    assert b"digit-0" in known
    assert [text for text in (b"patient-", b"rare-illness", b"/cache/", b"/north") if text in known] == []


def test_sums_give_the_local_measures_and_single_nobody_out(local, served):
    found = []
    for folder, run, executor in (local, served):
        candidate, scratch = last_model(folder, run), str(folder.scratch)
        requests = evaluation_requests(candidate, run.data, 1000, 1, scratch, recover=True)
        replies = ask_each(executor, "evaluate", {each.site.name: each for each in requests}, Sums)
        tensors = [item for reply in replies for item in Store(scratch).get(reply.ref).tensors.items()]
        smallest = min(tensor.min() for name, tensor in tensors if name.endswith(("count", "counts")))
        found.append((merge_evaluation(candidate, run.data, replies, scratch, recover=True), smallest))
    (here, smallest_here), (there, smallest_there) = found
    assert there.scalars() == pytest.approx(here.scalars())
    assert smallest_here == 1 and smallest_there >= 10
    assert not set(here.retrieval.groups) & set(there.retrieval.groups)


@pytest.fixture(scope="module")
def fitted_here(local):
    """The local run's head, on the labels that the remote sites name."""
    folder, run, _ = local
    pool = Pool.of([Samples(site.labelled) for site in run.data.sites])
    pool = pool.take(np.flatnonzero(pool.labels(run.data.targets)[0] < 4))
    target = run.data.targets[0].model_copy(update={"classes": run.data.targets[0].classes[:4]})
    labels, held_out = pool.labels([target]), pool.column(lambda samples: samples.held_out)
    labelled = Labelled([target], labels, pool.column(lambda samples: samples.groups), held_out, ~held_out[None])
    features = feature_sets(last_model(folder, run), run.data.sites, pool, lambda: None)
    (found,) = cross_validate(InMemory(labelled, features), [target]).values()
    return found, features["embedding"][held_out], labels[0, held_out]


def test_remote_sites_give_the_head_and_the_score_of_local_ones(fitted_here, served):
    (here, features, _), (folder, run, executor) = fitted_here, served
    probing = probe_at_sites(last_model(folder, run), run.data, str(folder.scratch), 1, executor)
    (head,), (score,) = probing.heads, probing.head_scores
    assert (score.metric, score.n, score.labels) == ("balanced_accuracy", here.scores.samples, here.labels.sum())
    # A site joins the folds in which a class has few samples, so its folds are not quite the local ones.
    assert score.value == pytest.approx(here.scores.mean, abs=0.015)
    assert (head.predictions(features) == here.head.predictions(features)).mean() > 0.98
    assert [probe.kind for probe in probing.probes] == ["ridge"] and len(score.by_class) == 4


def test_with_a_site_of_the_first_release_its_jobs_fit_the_head_and_a_finding_says_so(fitted_here, served):
    (_, features, labels), (folder, run, executor) = fitted_here, served

    class WithAnOldSite:
        def call(self, job, request, reply, deadline, site=""):
            if site == "south" and job not in ("probe", "score"):
                raise SiteFailure("refused", "the order cannot be read (work). Is jepaflow the same here?")
            return executor.call(job, request, reply, deadline, site)

    probing = probe_at_sites(last_model(folder, run), run.data, str(folder.scratch), 1, WithAnOldSite())
    (head,), (score,) = probing.heads, probing.head_scores
    assert (score.metric, score.protocol, score.n) == ("accuracy", "held out", len(labels))
    assert score.value == pytest.approx((head.predictions(features) == labels).mean()) and score.value > 0.9
    assert probing.findings[-1].cause == "not_cross_validated"
    assert fit_detector(last_model(folder, run), run.data, str(folder.scratch), 1, WithAnOldSite()) is None


def test_remote_sites_give_a_novelty_detector_like_the_local_one_and_count_what_it_flags(local, served):
    here, there = (
        fit_detector(last_model(folder, run), run.data, str(folder.scratch), 1, executor)
        for folder, run, executor in (local, served)
    )
    folder, run, executor = served
    model, pool = last_model(folder, run), Pool.of([Samples(site.holdout) for site in local[1].data.sites])
    features = features_of(model.load().embedder(), pool)
    assert np.corrcoef(here.log_distances(features), there.log_distances(features))[0, 1] > 0.95
    assert there.unfamiliar(features).mean() <= 0.05
    strict = replace(there, location=there.location - 2 * there.scale)
    counts = unfamiliar_at_sites(strict, model, run.data, str(folder.scratch), 1, executor)
    assert np.sum(list(counts.values()), 0).tolist() == [strict.unfamiliar(features).sum(), len(pool)]
    assert all(flagged for flagged, _ in counts.values())


def test_a_declared_target_with_too_few_labels_is_refused_as_in_a_local_run(remote):
    data = remote[1].data
    rare = data.targets[0].model_copy(update={"name": "rare", "labelled": 20})
    with pytest.raises(InputError, match="'rare' cannot be probed"):
        declared_first(data.model_copy(update={"targets": (*data.targets, rare)}), VerificationConfig(target="rare"))


def test_a_champion_with_another_hold_out_is_compared_on_all_the_labels(served):
    folder, run, executor = served
    model, rule = last_model(folder, run), run.data.holdout_rule
    ours, theirs = (ComparedModel(model, each, None) for each in (rule, rule.model_copy(update={"share": 0.2})))
    result = compare_with_champion(ours, theirs, run.data, str(folder.scratch), 1, executor)
    assert (result.won, result.gain.gain, "balanced accuracy" in result.gain.metric) == (False, 0, True)
    assert 0.8 * 600 < result.gain.samples <= 600
    assert result.cka == pytest.approx(1)


@contextlib.contextmanager
def answering(study, site, write):
    """In the place of the site, `write` gives what is put down in answer to each order."""
    site_folder, over = SiteFolder(study.url, site), threading.Event()

    def answer():
        while not over.wait(0.02):
            for order in (path.removeprefix("orders/") for path in site_folder.paths() if path.startswith("orders/")):
                if not order.startswith("."):
                    site_folder.write(f"answers/{order}", write(order))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(answer)
        try:
            yield
        finally:
            over.set()


@pytest.mark.parametrize("reason", ["bad_signature", "replayed"])
def test_a_forged_or_replayed_update_is_left_out_and_reported(study, reason, monkeypatch):
    messages = []
    monkeypatch.setattr(server, "signed", lambda *parts: messages.append(signed(*parts)) or messages[-1])
    with contextlib.ExitStack() as stack:
        stack.enter_context(study.serving("north"))
        with study.serving("south"):
            folder, run, executor = stack.enter_context(study.opened(study.config(CHANGES)))
            sent = study.round(folder, run, executor).entries[1].reply.update
        (true,) = (message for message in messages if sent.encode() in message)

        def forged(order):
            answer = Response.model_validate_json(true.partition(b"\n")[2])
            return signed(answer.model_copy(update={"order": order}), study.keys["north"])

        with answering(study, "south", forged if reason == "bad_signature" else lambda order: true):
            record = study.round(folder, run, executor)
    assert [entry.rejection and entry.rejection.reason for entry in record.entries] == [None, reason]
    assert record.outcome == "applied"
    assert [(each.cause, each.site) for each in training_findings(run, read_journal(folder), [])] == [(reason, "south")]


def test_an_old_sign_of_life_does_not_keep_a_site_alive(study, remote):
    folder, _, _ = remote
    beat = lambda order: signed(Response(order=order, beat=1), study.keys["south"])  # noqa: E731
    with (
        contextlib.closing(RemoteExecutor(study.config({"runner.patience": 0.4}))) as executor,
        answering(study, "south", beat),
        pytest.raises(SiteFailure, match="no heartbeat"),
    ):
        executor.call("train", site_request(folder, read_journal(folder), 1), SiteReply, None, "south")
    assert not [path for path in SiteFolder(study.url, "south").paths() if path.startswith("orders/")]


def test_an_error_leaves_the_site_without_its_text(study, capsys):
    broken = study.folder / "south" / "digit-1" / "patient-jane-doe.png"
    broken.write_bytes(b"not a picture")
    config = study.config()
    try:
        with (
            study.serving("north"),
            study.serving("south"),
            contextlib.closing(RemoteExecutor(config)) as executor,
            pytest.raises(InputError, match="south could not prepare: InputError, whose text is in the") as raised,
        ):
            prepare_run(config, executor)
    finally:
        broken.unlink()
    assert "jane" not in str(raised.value) and "patient-jane-doe" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"runner": "remote"}, "runner.store: is not set"),
        ({"federation.sites": 2}, "remote sites are named"),
        ({"federation.sites.north.key": None}, "federation.sites.north.key: is missing"),
        ({"federation.sites": {"a/b": {}}}, "'a/b' cannot name a remote site"),
        ({"model.encoder": "os:system"}, "model.encoder: a remote site runs only these"),
        ({"train.optimizer": "mine.py"}, "train.optimizer: a remote site runs only these"),
        ({"inject": [{"fault": "nan"}]}, "inject:"),
        ({"runner.store": "bucket"}, "is not a URL"),
    ],
)
def test_a_config_that_no_site_would_take_is_refused_at_once(study, changes, said):
    with pytest.raises(InputError, match=said):
        RemoteExecutor(study.config(changes))


def test_two_sites_cannot_share_a_key(study):
    with pytest.raises(InputError, match="north and south have the same key"):
        RemoteExecutor(study.config({"federation.sites.south.key": public_text(study.keys["north"])}))


def test_a_site_runs_only_the_frozen_models_that_its_own_config_names(study, tiny_vit):
    init = resolve_init(study.config({"model.objective": "adapt", "model.init": tiny_vit, "data.image_size": 32}))
    digest = init.config.model.frozen
    with (
        study.serving("north", frozen_models=[digest]),
        study.serving("south"),
        contextlib.closing(RemoteExecutor(init.config)) as executor,
    ):
        run = plan_run(init.config, prepare_run(init.config, executor, spec=init.spec))
        run = run.model_copy(update={"config": load_config(run.config, {"federation.quorum": 1.0})})
        with pytest.raises(InputError, match=f"^south could not .* frozen_models: {digest}"):
            prepare_frozen(Workspace.current().run_folder("0" * 32), run, executor)
