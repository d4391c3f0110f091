import json

import numpy as np
import pytest
from safetensors.torch import load, save
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.evaluation.spectral.recoverability import (
    Recoverability,
    fold_of,
    recoverability,
    recoverability_sums,
)

AGE = Target(name="age", kind="regression", labelled=1)
PET = Target(name="pet", kind="classification", classes=("cat", "dog", "eel"), labelled=1)


@pytest.fixture
def recover(transparent):
    def recover(sites, targets=(AGE,), **spectral):
        config, objective = Config(spectral={"timesteps": ()} | spectral), transparent(sites[0].features.shape[1])
        sums = (load(save(recoverability_sums(objective, site, targets, config))) for site in sites)
        return recoverability(sums, targets, config)

    return recover


@pytest.fixture
def pets(rng, in_memory):
    features = rng.normal(size=(600, 6)).cumsum(1)
    pet = (features[:, :3] + rng.normal(size=(600, 3))).argmax(1).astype(float)
    age = 50 + features[:, 4] + 2 * rng.normal(size=600)
    return in_memory(features, {"age": age, "pet": pet}, groups=np.arange(600) % 90)


def figures(found):
    return np.array(
        [[(e.energy_ratio, *e.interval, e.in_sample, e.samples) for e in row] for row in found.table.values()]
    )


def test_pure_noise_recovers_nothing_though_in_sample_it_seems_to(rng, in_memory, recover):
    features, age = rng.normal(size=(1000, 256)).astype(np.float32).astype(float), rng.normal(size=1000)
    found = recover([in_memory(features, {"age": age})]).clean()["age"]
    assert found["energy_ratio"] < 0.02 and found["interval"][0] == 0
    assert found["in_sample"] == pytest.approx(0.256, abs=0.04)
    assert found["in_sample"] == pytest.approx(LinearRegression().fit(features, age).score(features, age), abs=1e-10)


def test_a_class_label_and_each_of_its_columns_agree_with_scikit_learn(pets, recover):
    found, features, one_hot = (
        recover([pets], [PET]).clean(),
        pets.features.astype(float),
        np.eye(3)[pets.labels("pet").astype(int)],
    )
    fitted = LinearRegression().fit(features, one_hot).predict(features)
    held_out = cross_val_predict(LinearRegression(), features, one_hot, cv=PredefinedSplit(fold_of(pets.groups)))
    assert list(found) == ["pet", "pet=cat", "pet=dog", "pet=eel"]
    for key, guess, tolerance in (("in_sample", fitted, 1e-10), ("energy_ratio", held_out, 0.005)):
        whole, each = (r2_score(one_hot, guess, multioutput=how) for how in ("variance_weighted", "raw_values"))
        assert [row[key] for row in found.values()] == pytest.approx([whole, *each], abs=tolerance)


def test_merged_over_uneven_sites_with_missing_labels_the_table_equals_the_pooled_one(pets, recover):
    pets.columns["age"][:150] = pets.columns["pet"][100:130] = np.nan
    sites = [pets.part(rows) for rows in np.split(np.arange(600), [1, 1, 120, 200])]
    pooled, merged = (recover(parts, [AGE, PET], timesteps=(50, 400)) for parts in ([pets], sites))
    assert (merged.clean()["age"]["samples"], merged.clean()["pet"]["samples"]) == (450, 570)
    np.testing.assert_allclose(figures(merged), figures(pooled), atol=1e-8, rtol=0)


def test_a_missing_label_leaves_its_sample_out_of_that_label_only(pets, recover):
    whole, rest = recover([pets], [PET]), recover([pets.part(np.arange(150, 600))], [AGE])
    pets.columns["age"][:150] = np.nan
    np.testing.assert_allclose(figures(recover([pets], [AGE, PET])), np.vstack([figures(rest), figures(whole)]))


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_a_unit_gaussian_is_recovered_from_its_noisy_self_by_alpha_bar(rng, in_memory, recover, schedule):
    x = rng.normal(size=(4000, 1))
    found = recover([in_memory(x, {"age": x[:, 0]})], schedule=schedule, timesteps=(999, 100, 400))
    assert found.timesteps == (None, 100, 400, 999)
    assert [energy.energy_ratio for energy in found.table["age"]] == pytest.approx(found.alpha_bars, abs=0.03)


def test_the_interval_covers_the_true_share_about_as_often_as_it_says(rng, in_memory, recover):
    def covers():
        x = rng.normal(size=(200, 3))
        low, high = recover([in_memory(x, {"age": x[:, 0] + rng.normal(size=200)})]).clean()["age"]["interval"]
        return low < 0.5 < high and high - low < 0.5

    assert np.mean([covers() for _ in range(100)]) > 0.87


def test_knowing_the_patient_is_not_recovering_the_label(rng, in_memory, recover):
    patients = np.arange(800) // 20
    features, age = rng.normal(size=(40, 64))[patients], rng.normal(size=40)[patients]
    found = recover([in_memory(features + 0.1 * rng.normal(size=(800, 64)), {"age": age}, patients)]).clean()["age"]
    assert found["in_sample"] > 0.99 and found["energy_ratio"] < 0.1


def test_signal_is_found_among_more_features_than_samples_with_dead_and_duplicate_ones(rng, in_memory, recover):
    age = rng.normal(size=80)
    features = age[:, None] + rng.normal(size=(80, 60))
    found = recover([in_memory(np.hstack([features, features, np.zeros((80, 5))]), {"age": age})])
    assert found.clean()["age"]["energy_ratio"] > 0.9


def test_constant_and_absent_attributes_are_skipped_with_a_warning(pets, recover):
    pets.columns["age"][:] = 0.1
    pets.columns["pet"][pets.columns["pet"] == 2] = 0
    pets.columns["height"] = np.full(600, np.nan)
    found = recover([pets], [AGE, PET, AGE.model_copy(update={"name": "height"})])
    assert list(found.table) == ["pet", "pet=cat", "pet=dog"]
    assert [warning.split(": skipped")[0] for warning in found.warnings] == ["age", "pet=eel", "height"]


def test_constant_features_recover_nothing(pets, recover):
    pets.features[:] = 0.3
    found = recover([pets]).clean()["age"]
    assert found["energy_ratio"] == found["in_sample"] == 0


@pytest.mark.parametrize(("spoiled", "warning"), [("features", "not finite"), ("groups", "one fold")])
def test_a_figure_that_cannot_be_taken_is_null_with_a_warning(pets, recover, spoiled, warning):
    getattr(pets, spoiled)[:] = np.nan if spoiled == "features" else 7
    found = Recoverability.model_validate_json(recover([pets]).model_dump_json())
    assert json.loads(json.dumps(found.clean(), allow_nan=False))["age"]["energy_ratio"] is None
    assert warning in found.warnings[0]


def test_the_user_chooses_attributes_and_caps_the_samples(pets, recover):
    found = recover([pets], [AGE, PET], attributes=["age"], max_samples=100).clean()
    assert list(found) == ["age"] and found["age"]["samples"] == 100
    assert recover([pets], [AGE, PET], attributes=[]).table == {}
    with pytest.raises(InputError, match=r"spectral\.attributes: there is no label 'pets'\. Choose from age, pet"):
        recover([pets], [AGE, PET], attributes=["pets"])


def test_too_few_samples_give_no_figure_and_a_reason(pets, in_memory, recover):
    found = recover([in_memory(pets.features[:9], {"pet": pets.labels("pet")[:9]})], [PET])
    assert found.table and all(row["energy_ratio"] is row["in_sample"] is None for row in found.clean().values())
    assert found.clean()["pet"]["samples"] == 9
    assert "pet: not measured, as 9 held-out samples have this label and 30 are needed" in found.warnings[-1]


def test_a_class_with_too_few_samples_has_no_figure_while_the_others_do(pets, recover):
    pets.columns["pet"][np.flatnonzero(pets.columns["pet"] == 2)[3:]] = 1
    found = recover([pets], [PET])
    assert [name for name, row in found.clean().items() if row["energy_ratio"] is None] == ["pet=eel"]
    assert found.warnings == ("pet=eel: not measured, as a class needs 5 held-out samples.",)
