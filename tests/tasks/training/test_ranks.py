"""Real ranks, over gloo on loopback."""

import contextlib
import math
import os
import time
from pathlib import Path

import psutil
import pytest
import torch

from jepaflow.configs.model import ON_FROZEN
from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.torchrun import JOINED
from jepaflow.flows.runtime.executors import watchdog
from jepaflow.flows.runtime.executors.local import LocalExecutor
from jepaflow.models.objectives.registry import OBJECTIVES
from jepaflow.tasks.faults.trace import Trace
from jepaflow.tasks.federation.attempts import site_request
from jepaflow.tasks.federation.site import train_site
from jepaflow.tasks.run.environment import sites_at_once
from jepaflow.tasks.run.executor import SiteFailure
from jepaflow.tasks.run.journal import SiteReply
from jepaflow.tasks.training.distributed import process_group
from jepaflow.tasks.training.distributed.ranks import RankContext, RankFailure, lead
from jepaflow.tasks.training.environment import current_environment

from . import rank_jobs

UNEVEN = {"model.norm": "group", "train.batch_size": 31, "train.optimizer": "nesterov", "federation.proximal": 0.1}


@pytest.fixture(scope="module", autouse=True)
def importable_jobs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        patch.setenv("OMP_NUM_THREADS", "1")
        yield
    process_group.stop_local_ranks()


def followers():
    return [child for child in psutil.Process().children(True) if process_group.FOLLOW in child.cmdline()]


def leading(job, request, ranks):
    return getattr(rank_jobs, job)(request, lead(f"rank_jobs:follow_{job}", request, ranks, lambda: None))


def gap(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in OBJECTIVES if name not in ON_FROZEN])
def test_two_uneven_ranks_give_the_outcome_and_gradient_of_one_for_half_the_work(name):
    outcome, gradient, rows = leading("gradients", name, 2)
    alone, whole, all_rows = rank_jobs.gradients(name, RankContext())
    torch.testing.assert_close(outcome, alone, atol=1e-4, rtol=1e-4)
    assert gap(gradient, whole) < 1e-4
    assert 0.5 <= rows / all_rows < 0.55


@pytest.mark.slow
def test_a_run_on_two_ranks_matches_one_process_and_repeats_bit_for_bit(small_federation):
    one, two, again = (small_federation(UNEVEN | {"train.ranks": ranks}, sites=2).train() for ranks in (1, 2, 2))

    def moved(federation):
        first, last = (federation.store.get(federation.history[at].result).tensors for at in (0, -1))
        return torch.cat([(last[name] - first[name]).flatten() for name in sorted(first)])

    assert gap(moved(two), moved(one)) < 1e-4
    assert two.history[-1].metrics == pytest.approx(one.history[-1].metrics, rel=1e-3)
    assert two.history[-1].samples_seen == one.history[-1].samples_seen
    assert two.history[-1].weights_hash == again.history[-1].weights_hash


@pytest.mark.slow
def test_ranks_listen_on_loopback_only(small_federation):
    federation, addresses = small_federation({"train.ranks": 2}, sites=1), set()

    def look():
        addresses.update(each.laddr.ip for rank in followers() for each in rank.net_connections())

    assert train_site(site_request(federation.folder, federation.history, 0), look).update
    assert addresses and addresses <= {"127.0.0.1", "::1"}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["inplace_operation", "non_finite_input", "collapse"])
def test_a_fault_in_training_ends_as_it_does_in_one_process(small_federation, fault):
    changes = UNEVEN | {"model.objective": "ijepa", "model.encoder": "vit", "model.patch": 2, "model.heads": 2}

    def ending(ranks):
        federation = small_federation(changes | {"train.ranks": ranks}, sites=1, inject=[{"fault": fault}])
        [reply] = federation.replies()
        trace = Trace.load(federation.folder.trace(0, 1))
        return bool(reply.failure), bool(trace.crash), reply.metrics.get("loss", math.inf)

    assert ending(2) == pytest.approx(ending(1), rel=1e-3, nan_ok=True)


@pytest.mark.slow
def test_a_rank_that_is_killed_is_its_sites_crash_and_the_retry_sends_the_same_update(small_federation):
    federation, beats = small_federation({"train.ranks": 2}, sites=1), iter(range(1000))
    request = site_request(federation.folder, federation.history, 0)
    unbroken = train_site(request, lambda: None)

    def kill_in_mid_round():
        if torch.distributed.is_initialized() and next(beats) == 3:
            followers()[0].kill()

    with pytest.raises(SiteFailure, match="rank 1: its process died") as caught:
        train_site(request, kill_in_mid_round)
    assert caught.value.reason == "crash" and not followers()
    assert train_site(request, lambda: None).update == unbroken.update


@pytest.mark.slow
def test_a_rank_that_freezes_is_its_sites_hang_and_ends_with_rank_0(small_federation, monkeypatch):
    federation = small_federation({"train.ranks": 2}, sites=1, steps=10_000)
    request = site_request(federation.folder, federation.history, 0)
    process_group.stop_local_ranks()
    with contextlib.closing(LocalExecutor()) as workers:
        with contextlib.closing(workers.start("train", request.model_dump_json())) as messages:
            while not (joined := [rank for rank in followers() if rank.net_connections()]):
                assert "error" not in next(messages)
            joined[0].suspend()
            monkeypatch.setattr(watchdog, "FIRST_TIMEOUT", 1)
            monkeypatch.setattr(watchdog, "MIN_TIMEOUT", 1)
            with pytest.raises(SiteFailure, match="no heartbeat"):
                watchdog.Watchdog().reply("train", messages, SiteReply, None)
        give_up = time.monotonic() + 60
        with contextlib.suppress(psutil.NoSuchProcess):
            while joined[0].status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < give_up
                time.sleep(0.05)


@pytest.mark.slow
def test_three_ranks_drop_other_units_accumulate_gradients_and_name_the_one_that_fails():
    outputs, gradient, draws = leading("dropped", "", 3)
    assert len({tuple(row.tolist()) for row in outputs == 0}) == 6
    assert len(set(draws.tolist())) == 1
    # Each of 12 rows keeps half of its units, at twice their size.
    assert torch.allclose(gradient / 2, (gradient / 2).round(), atol=1e-5) and 10 < gradient.mean() < 14
    with pytest.raises(RankFailure, match="rank 2: MemoryError: no room") as caught:
        leading("dropped", "2", 3)
    assert not caught.value.died and not followers()


@pytest.mark.slow
def test_a_round_does_not_count_if_a_rank_died_without_an_exchange_failing():
    with pytest.raises(RankFailure, match=r"rank 1: its process died \(exit status 9\)"):
        leading("unnoticed", "", 2)


@pytest.fixture
def torchrun(monkeypatch):
    told = {"RANK": 0, "WORLD_SIZE": 4, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": 1, "MASTER_ADDR": "head"}
    elastic = {"RUN_ID": "none", "RESTART_COUNT": 0, "USE_AGENT_STORE": True}
    for name, value in (told | {f"TORCHELASTIC_{key}": value for key, value in elastic.items()} | {JOINED: 1}).items():
        monkeypatch.setenv(name, str(value))


def test_torchrun_sets_the_number_of_ranks_and_takes_one_site_at_a_time(torchrun):
    environment = current_environment(Config(train={"device": "cpu"}), 4)
    assert (environment.ranks, sites_at_once(environment)) == (4, 1)


@pytest.mark.parametrize(
    ("sections", "complaint"),
    [
        ({"train": {"device": "cpu", "ranks": 2}}, "train.ranks: is 2, and torchrun started 4"),
        ({"train": {"device": "cpu", "batch_size": 7}}, "train.batch_size: .* Set it to 8"),
        ({"runner": "ray"}, "one site at a time"),
    ],
)
def test_what_the_ranks_cannot_do_is_refused_at_the_start(torchrun, sections, complaint):
    with pytest.raises(InputError, match=complaint):
        current_environment(Config(**sections), 1)


def test_a_clusters_gpus_count_and_not_the_coordinators():
    devices = [current_environment(Config(runner={"kind": "ray", "gpus": gpus}), 1).device for gpus in (0, 1)]
    assert devices == ["cpu", "cuda"]
