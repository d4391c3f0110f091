"""Submissions in real rounds, on real digits."""

import pytest

from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.faults.diagnosis import diagnose_run
from jepaflow.tasks.faults.finding import alarms
from jepaflow.tasks.faults.trace import Trace

STEP = '    optimizer_state["optimizer"].step()\n'
SCHEDULE = '    optimizer_state["scheduler"].step()\n'


def trace_of(federation):
    return Trace.join([Trace.load(federation.folder.trace(0, record.round)) for record in federation.history[1:]])


def test_sites_keep_a_submission_s_state_and_a_repeated_round_stores_the_same(small_federation, submission):
    counted = {
        "USE_PYTORCH_DDP = ": "CALLS = []\nUSE_PYTORCH_DDP = ",
        SCHEDULE: f"{SCHEDULE}    CALLS.append(global_step)\n    assert len(CALLS) == global_step + 1\n",
    }
    federation = small_federation({"train.optimizer": submission(counted)}, sites=2).train(1)
    first, again = ([(reply.update, reply.state) for reply in federation.replies()] for _ in range(2))
    assert first == again
    assert federation.train().rejections == {}
    assert any("no batch size for lejepa" in note for note in federation.run.data.notes)

    trace = trace_of(federation)
    assert [point.lr for point in trace.points] == pytest.approx([2e-3, 2.5e-3, 3e-3, 3.5e-3] + [4e-3] * 14)
    assert all(layer.grad_norm is not None for layer in trace.snapshots[0].layers.values())
    assert alarms(diagnose_run({"site-0": trace}, federation.run.config)) == []
    assert federation.history[-1].entries[0].reply.metrics["submission_loss"] > 0


def test_the_fault_report_sees_a_submission_s_missing_zero_grad(small_federation, submission):
    path = submission({'    optimizer_state["optimizer"].zero_grad()\n': ""})
    federation = small_federation({"train.optimizer": path}, sites=1, rounds=1, steps=12).train()
    findings = diagnose_run({"site-0": trace_of(federation)}, federation.run.config)
    assert "missing_zero_grad" in [finding.kind for finding in findings]


def test_prepare_for_eval_comes_after_the_last_round_only(small_federation, submission):
    zeroing = (
        "def prepare_for_eval(optimizer_state, current_param_container, **_):\n"
        "    next(current_param_container.parameters()).data[0] = 0\n"
        "    return optimizer_state, current_param_container, None\n\n\ndef data_selection("
    )
    changes = {"train.optimizer": submission({"def data_selection(": zeroing})}
    federation = small_federation(changes, sites=1, rounds=2, steps=3).train()
    name = next(iter(federation.run.untrained().state_dict()))
    zeroed = [federation.store.get(each.result).tensors[name][0].abs().max() < 1e-6 for each in federation.history]
    assert zeroed == [False, False, True]


def test_unseeded_randomness_is_stated(small_federation, submission):
    path = submission(
        {"import torch": "import random, torch", "loss.backward()": "(loss * random.random()).backward()"}
    )
    assert "a resume or a replay cannot" in small_federation({"train.optimizer": path}).run.data.notes[-1]


CLOSURE = {
    '"scheduler": warmup}': '"scheduler": warmup, "tick": lambda ticks=[]: ticks.append(1) or len(ticks)}',
    "loss.backward()": '(loss * optimizer_state["tick"]()).backward()',
}


@pytest.mark.parametrize(
    ("edits", "changes", "said"),
    [
        (CLOSURE, {}, "trains differently once its state has been stored"),
        ({'"scheduler": warmup}': '"scheduler": warmup, "rates": iter([1])}'}, {}, "holds an iterator"),
        ({}, {"federation.proximal": 0.1}, "federation.proximal"),
        ({}, {"inject": [{"fault": "lr_too_high"}]}, "needs a built-in optimizer"),
        ({}, {"model.objective": "spectral", "spectral.outputs": 4}, "its own backward pass"),
        ({STEP: "    workload.eval_model(8, model)\n"}, {}, "not in a run"),
        ({STEP: "    1 / 0\n"}, {}, r"ZeroDivisionError: division by zero \(changed.py, line 48\)"),
        ({"4e-3": "hyperparameters.learning_rate"}, {}, "set train.hyperparameters.learning_rate"),
        ({"loss.backward()": "torch.autograd.grad(loss, [*model.parameters()])"}, {"train.ranks": 2}, "train.ranks"),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call")
def test_what_a_run_cannot_keep_is_refused_before_it_starts(small_federation, submission, edits, changes, said):
    with pytest.raises(InputError, match=said):
        small_federation({"train.optimizer": submission(edits), **changes})


def test_state_that_cannot_be_stored_does_for_one_round(small_federation, submission):
    federation = small_federation({"train.optimizer": submission(CLOSURE)}, sites=1, rounds=1).train()
    assert federation.history[-1].result != federation.history[0].result
