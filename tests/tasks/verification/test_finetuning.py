"""The supervised stage, in this process."""

import numpy as np
import pytest
from sklearn.datasets import load_digits

from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.audit.audit import audit
from jepaflow.tasks.evaluation.candidate import final_candidate
from jepaflow.tasks.evaluation.head_validation import validate_heads
from jepaflow.tasks.federation.findings import SiteTraces
from jepaflow.tasks.federation.loop import run_rounds
from jepaflow.tasks.federation.rounds import open_journal
from jepaflow.tasks.run.description import load_run
from jepaflow.tasks.run.executor import InProcess
from jepaflow.tasks.run.journal import read_journal, record_path
from jepaflow.tasks.verification.finetuning import check_finetuning, judge_stage, open_stage, stage_findings

pytestmark = pytest.mark.slow
IMAGES, DIGITS = (load_digits().images * 255 / 16).round().astype(np.uint8), load_digits().target


def finetuned(federation):
    stage = open_stage(federation.folder, InProcess())
    run = load_run(stage)
    open_journal(stage, run)
    list(run_rounds(stage, SiteTraces(stage, [site.name for site in run.data.sites])))
    return stage, judge_stage(federation.folder, InProcess())


def with_labels(folder, labels):
    np.savez(folder / "digits.npz", images=IMAGES[: len(labels)], labels=labels)
    return {"data.source": folder / "digits.npz", "data.holdout": 0.3}


def test_memorised_labels_are_not_scored_so_random_ones_gain_nothing(small_federation, tmp_path):
    changes = with_labels(tmp_path, np.random.default_rng(0).integers(3, size=200))
    federation = small_federation(changes | {"finetune": {"steps": 400, "rounds": 2}}, sites=1, rounds=1).train()
    stage, result = finetuned(federation)
    assert read_journal(stage)[-1].metrics["loss"] < 0.7 * np.log(3)
    assert not result.kept and result.gain.ours < 0.5
    assert result.gain.samples == federation.run.data.sites[0].holdout.count
    assert not final_candidate(federation.folder, federation.run, federation.history[-1]).config.verification.finetuned


def test_a_number_is_learned(small_federation, tmp_path):
    changes = with_labels(tmp_path, 1000 + 10.5 * DIGITS[:900]) | {"finetune": {"steps": 300, "rounds": 3}}
    federation = small_federation(changes, sites=1, rounds=1).train()
    result = finetuned(federation)[1]
    assert result.kept and result.gain.ours < 0.8 * result.gain.theirs
    model = final_candidate(federation.folder, federation.run, federation.history[-1])
    ((head,),) = map(dict.values, validate_heads([(model, federation.run.data)], "", 1, InProcess()))
    assert (head.protocol, head.scores.samples) == ("held out", federation.run.data.sites[0].holdout.count)


def test_the_stage_is_screened_resumed_and_audited(small_federation):
    bad = [{"fault": "scale", "site": 2, "from_round": 2}]
    federation = small_federation({"finetune": {"steps": 54, "rounds": 3}}, rounds=1, inject=bad).train()
    stage, _ = finetuned(federation)
    (finding,) = stage_findings(federation.folder)
    assert (finding.cause, finding.site, finding.evidence[:14]) == ("scale", "site-2", "In fine-tuning")
    unbroken = read_journal(stage)[-1].weights_hash
    record_path(stage, 3).unlink()
    assert read_journal(finetuned(federation)[0])[-1].weights_hash == unbroken
    checks = audit(federation.folder).checks
    assert ("fine-tuning replay", "intact") in [(check.subject, check.result) for check in checks]
    assert "altered" not in [check.result for check in checks]
    record_path(stage, 1).write_text(record_path(stage, 1).read_text().replace('"samples_seen": ', '"samples_seen": 1'))
    assert [check.subject for check in audit(federation.folder).altered] == ["fine-tuning chain"]


def test_too_few_held_out_labels_are_refused_before_training(small_federation, tmp_path):
    run = small_federation(with_labels(tmp_path, DIGITS[:60]) | {"finetune.steps": 10}, sites=1).run
    with pytest.raises(InputError, match="30 held-out ones"):
        check_finetuning(run.config, run.data)
