"""Whole rounds in this process, on real digits."""

import time

import pytest
import torch

from jepaflow.configs.loading import load_config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.models.objectives.base import Role, names_with_role
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.federation.attempts import round_requests
from jepaflow.tasks.federation.planning import plan_run
from jepaflow.tasks.federation.rounds import close_round, open_journal
from jepaflow.tasks.federation.screening.screen import screen
from jepaflow.tasks.federation.site import train_site
from jepaflow.tasks.run.description import save_run
from jepaflow.tasks.sharding.store import Store
from jepaflow.tasks.sharding.tensors import strip_prefix

TINY = ["model.width=16", "model.projector=[16, 8]", "train.steps=24", "train.batch_size=16", "train.threads=1"]
IJEPA = ["model={objective: ijepa, encoder: vit, width: 12, depth: 1, pred_width: 12, pred_depth: 1}"]


@pytest.fixture
def federate(tmp_path_factory):
    def run_rounds(*overrides, order=list):
        config = load_config("digits", [*TINY, "federation={rounds: 2, screening: {enabled: false}}", *overrides])
        run = plan_run(config, prepare_data(config, tmp_path_factory.getbasetemp() / "cache"))
        save_run(folder := RunFolder(tmp_path_factory.mktemp("run")), run)
        history = [open_journal(folder, run)]
        while len(history) <= config.federation.rounds:
            replies = [train_site(request, lambda: None) for request in order(round_requests(folder, run, history)[0])]
            history.append(close_round(folder, run, screen(folder, run, history, replies), [], time.time()))
        return run, Store(str(folder.store)), history

    return run_rounds


def averaged(store, record, part):
    total = sum(entry.samples for entry in record.entries)
    sent = [
        (strip_prefix(store.get(entry.reply.update).tensors, part), entry.samples / total) for entry in record.entries
    ]
    return {name: sum(share * tensors[name].double() for tensors, share in sent) for name in sent[0][0]}


@pytest.mark.parametrize("model", [[], IJEPA], ids=["lejepa", "ijepa"])
def test_the_server_rate_scales_weights_but_neither_buffers_nor_ema(federate, model):
    run, store, history = federate(*model, "federation.server_lr=0.5")
    before, after = (store.get(record.result).tensors for record in history[-2:])
    deltas, buffers = averaged(store, history[-1], "delta"), averaged(store, history[-1], "buffer")
    roles = run.untrained().roles()
    assert names_with_role(roles, Role.EMA if model else Role.BUFFER)
    assert len({entry.samples for entry in history[-1].entries}) == 4
    for name, role in roles.items():
        rate = 0.5 if role == Role.TRAINABLE else 1
        expected = buffers[name] if role == Role.BUFFER else before[name] + rate * deltas[name]
        assert after[name].dtype == before[name].dtype
        torch.testing.assert_close(after[name].double(), expected, atol=1e-6, rtol=1e-6)


def test_the_hash_follows_the_seed_and_not_the_order_of_arrival(federate):
    forwards, backwards, reseeded = federate(), federate(order=reversed), federate("seed=1")
    assert forwards[2][-1].weights_hash == backwards[2][-1].weights_hash != reseeded[2][-1].weights_hash


def test_a_fraction_of_the_sites_is_drawn_and_does_all_the_steps(federate):
    _, _, history = federate("federation={fraction: 0.5, rounds: 6}")
    draws = {tuple(record.by_site) for record in history[1:]}
    assert {len(draw) for draw in draws} == {2}
    assert len(draws) > 1
    assert history[-1].samples_seen == 24 * 16


def test_old_rounds_are_pruned_and_the_latest_kept_whole(federate):
    _, store, history = federate("federation={rounds: 5, sites: 2}", "sharding.keep_rounds=2")
    assert [store.exists(record.result) for record in history] == [True, False, False, True, True, True]
    assert [store.exists(record.entries[0].reply.update) for record in history[1:]] == [False] * 3 + [True] * 2


@pytest.mark.parametrize(
    "override", ["model.objective=lejeppa", "federation.aggregator=mean", "train.optimizer=x", "inject=[{fault: nann}]"]
)
def test_an_unknown_name_is_refused_before_training(federate, override):
    with pytest.raises(InputError, match="is unknown"):
        federate(override)
