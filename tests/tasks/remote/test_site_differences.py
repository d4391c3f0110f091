"""Sites that name their classes differently, come late, or run another release."""

import contextlib
import shutil

import numpy as np
import pytest
from PIL import Image

from jepaflow.configs.loading import load_config
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.site_profiles import differences
from jepaflow.tasks.evaluation.candidate import candidate_of
from jepaflow.tasks.evaluation.head_validation import validate_heads
from jepaflow.tasks.federation.findings import run_findings
from jepaflow.tasks.remote.site_check import check_site
from jepaflow.tasks.run.executor import TooFewAnswers
from jepaflow.tasks.run.journal import read_journal


@pytest.fixture(scope="module")
def renamed(study):
    """South's data, as a lab with other habits would have it."""
    for old, new in {"digit-1": "Digit-1", "digit-2": "digits-2", "digit-3": "digit-3"}.items():
        shutil.copytree(study.folder / "south" / old, study.folder / "renamed" / new)
    return {"source": "renamed"}


def opened(study, south, changes=None):
    with study.serving("north"), study.serving("south", data=south), study.opened(study.config(changes)) as (_, run, _):
        return run, {finding.cause: finding for finding in run_findings(run, [], [])}


def test_case_is_merged_and_a_near_duplicate_is_warned_of(study, renamed):
    run, findings = opened(study, renamed)
    assert run.data.targets[0].classes == ("digit-0", "digit-1", "digit-2", "digit-3", "digits-2")
    north, south = (len(list((study.folder / site / "digit-1").iterdir())) for site in ("north", "south"))
    assert f"  digit-1: north {north}, south {south}" in run.data.notes
    assert findings["similar_classes"].fix.text == "If so, set data.classes: {'digits-2': 'digit-2'}."
    assert "'digit-0' (north)" in findings["class_at_one_site"].evidence
    assert sum(note.startswith("Warning") for note in run.data.notes) == len(findings) == 2


@pytest.mark.parametrize("where", ["run", "site"])
def test_data_classes_merges_the_rest(study, renamed, where):
    names = {"DIGITS-2": "digit-2"}
    run, findings = opened(
        study, *((renamed, {"data.classes": names}) if where == "run" else (renamed | {"classes": names},))
    )
    assert run.data.targets[0].classes == ("digit-0", "digit-1", "digit-2", "digit-3")
    assert run.data.targets[0].labelled == sum(site.labelled.count for site in run.data.sites)
    assert "similar_classes" not in findings


def test_named_local_sites_merge_alike(study, renamed):
    changes = {
        "federation.sites.south.source": study.folder / "renamed",
        "data.classes": {"digits-2": "digit-2", 7: "x"},
    }
    with study.opened(study.config(changes, remote=False)) as (_, run, _):
        assert len(run.data.targets[0].classes) == 4
        assert any("data.classes renames 7, which no sample here has" in note for note in run.data.notes)


def test_a_site_with_inverted_images_is_warned_of(study):
    for path in (study.folder / "south").rglob("*.png"):
        (folder := study.folder / "inverted" / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(255 - np.array(Image.open(path))).save(folder / path.name)
    assert opened(study, {"source": "inverted"})[1]["site_statistics"].site == "south"


def test_a_run_starts_with_a_quorum_but_not_past_a_refusal(study):
    brief = {"runner.patience": 1.5}
    with study.serving("south"):
        with study.opened(study.config(brief)) as (folder, run, executor):
            assert [entry.site for entry in study.round(folder, run, executor).entries] == [1]
        assert [(each.cause, each.site) for each in run_findings(run, [], [])] == [("absent", "north")]
        with contextlib.ExitStack() as stack, pytest.raises(TooFewAnswers, match="north"):
            stack.enter_context(study.opened(study.config(brief | {"federation.quorum": 1})))
        with (
            study.serving("north", limits={"fewest_samples": 1000}),
            pytest.raises(InputError, match="too few samples"),
        ):
            study.opened(study.config()).__enter__()


def test_site_check_says_when_the_coordinator_runs_another_release(study):
    def of_releases():
        return [warning for warning in check_site(study.site("north")).warnings if "jepaflow" in warning]

    opened(study, {"source": "south"})
    assert not of_releases()
    (study.folder / "bucket/shelves/release").write_text("9.0.0")
    assert "its coordinator 9.0.0" in of_releases()[0]


def test_scores_can_be_told_apart_by_site(study):
    with study.all_serving(), study.opened(study.config()) as (folder, run, executor):
        model = candidate_of(folder, run, read_journal(folder)[0])
        ((head,),) = map(dict.values, validate_heads([(model, run.data)], str(folder.scratch), 1, executor))
    samples = {site: gain.samples for site, gain in head.gains_by_site(head).items()}
    assert sum(samples.values()) == head.scores.samples and samples["north"] > samples["south"] > 0


def test_a_site_whose_signals_run_at_another_rate_is_warned_of(tmp_path):
    seconds, sites = np.arange(125 * 400) / 125, {}
    for place, hertz in enumerate((1.1, 1.2, 4.0)):
        wave = np.sin(2 * np.pi * (hertz * seconds + np.sin(seconds / 9)))
        np.savetxt(path := tmp_path / f"{place}.csv", np.c_[seconds, wave], "%.4f", ",", header="time,ppg", comments="")
        sites[f"ward-{place}"] = {"source": path}
    data = prepare_data(load_config("signals", {"federation.sites": sites, "data.holdout": 0.001}), tmp_path / "cache")
    assert [(each.cause, each.site) for each in differences(data.sites, (), data.spec)] == [
        ("site_statistics", "ward-2")
    ]
