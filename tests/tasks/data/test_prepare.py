import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jepaflow.configs.support.errors import InputError
from jepaflow.models.inputs import Resize
from jepaflow.tasks.data.samples import Samples

FLAT = [f"{index:02}.png" for index in range(30)]
CLASSES = [f"{'cat' if index % 2 else 'dog'}/{index:02}.png" for index in range(30)]


def pixels(selection):
    return Samples(selection).batch(np.arange(selection.count)).x.numpy()


def said(data):
    return "\n".join(data.notes)


def test_samples_are_the_files_pixels_under_their_names(prepare, folder, picture, names):
    train = prepare(folder(FLAT)).sites[0].train
    for name, x in zip(names(train), pixels(train), strict=True):
        np.testing.assert_array_equal(x, picture(int(name[:2])).transpose(2, 0, 1) / np.float32(255))


def test_batches_cover_the_rows_asked_for_down_to_a_last_batch_of_one(prepare, folder):
    samples = Samples(prepare(folder(FLAT)).sites[0].train)
    batches = list(samples.batches(2, np.array([4, 0, 3])))
    assert [batch.ids.tolist() for batch in batches] == [samples.ids[[4, 0]].tolist(), [samples.ids[3]]]
    assert samples.start_seconds is None


def test_normalisation_comes_from_training_samples_only(prepare, folder):
    data = prepare(folder(FLAT), holdout=0.5)
    x = pixels(data.sites[0].train)
    np.testing.assert_allclose(data.spec.mean, x.mean((0, 2, 3)), rtol=1e-4)
    np.testing.assert_allclose(data.spec.std, x.std((0, 2, 3)), rtol=1e-4)


@pytest.mark.parametrize(("side", "picked"), [(8, 8), (28, 28), (64, 64), (300, 64)])
def test_the_size_is_picked_from_the_data(prepare, tmp_path, picture, side, picked):
    np.save(tmp_path / "images.npy", picture(0, (6, side, side)))
    data = prepare(tmp_path / "images.npy")
    assert data.spec.shape == (1, picked, picked)
    assert f"{picked}×{picked}, grey" in data.notes[0]


def test_no_sample_changes_side_with_more_data_another_seed_or_another_size(prepare, folder, names):
    before = prepare(folder(FLAT), holdout=0.3).sites[0]
    more = folder([f"new/{name}" for name in FLAT], first_seed=100)
    after = prepare(more, holdout=0.3, seed=7, image_size=8).sites[0]
    assert set() < set(names(before.holdout)) < set(names(after.holdout))
    assert set(names(before.train)) < set(names(after.train))


def test_growing_data_decodes_only_the_new_files(prepare, folder):
    assert "30 files decoded, 0 reused" in said(prepare(folder(FLAT)))
    root = folder(["late.png"], first_seed=99)
    (root / "00.png").rename(root / "renamed.png")
    grown = prepare(root)
    assert "1 file decoded, 30 reused" in said(grown)
    np.testing.assert_array_equal(pixels(grown.sites[0].train), pixels(prepare(root, cache="other").sites[0].train))


def test_the_fingerprint_follows_content_labels_and_split_but_not_paths(prepare, folder, tmp_path, picture):
    root = folder(CLASSES)
    first = prepare(root).fingerprint
    assert prepare(shutil.copytree(root, tmp_path / "copy"), seed=3, federation={"sites": 2}).fingerprint == first
    seen = {first, prepare(root, holdout=0.5).fingerprint}
    (root / "dog/00.png").rename(root / "cat/00.png")
    seen.add(prepare(root).fingerprint)
    Image.fromarray(picture(77)).save(root / "cat/00.png")
    assert len(seen | {prepare(root).fingerprint}) == 4


def test_samples_and_labels_have_fingerprints_of_their_own(prepare, folder, picture):
    root = folder(CLASSES)
    first = prepare(root)
    (root / "dog/00.png").rename(root / "cat/moved.png")
    relabelled, unlabelled = prepare(root), prepare(root, labels="none")
    assert first.samples_fingerprint == relabelled.samples_fingerprint == unlabelled.samples_fingerprint
    assert len({each.labels_fingerprint for each in (first, relabelled, unlabelled)}) == 3
    Image.fromarray(picture(77)).save(root / "cat/new.png")
    grown = prepare(root, labels="none")
    assert grown.samples_fingerprint != first.samples_fingerprint
    assert grown.labels_fingerprint == unlabelled.labels_fingerprint


def test_a_copy_in_another_format_or_group_counts_once(prepare, folder):
    root = folder([f"p{index}_a.png" for index in range(20)])
    for index in range(20):
        Image.open(root / f"p{index}_a.png").save(root / f"q{index}_a.bmp")
    data = prepare(root, group="^([^_]+)_", holdout=0.5)
    train, holdout = (set(Samples(part).ids) for part in (data.sites[0].train, data.sites[0].holdout))
    assert len(train | holdout) == 20 == len(train) + len(holdout)
    assert "20 images left out as copies" in said(data)


def test_a_late_copy_never_moves_a_trained_sample_into_the_holdout(prepare, folder):
    root = folder([f"p{index}_a.png" for index in range(20)])
    trained = set(Samples(prepare(root, group="^([^_]+)_", holdout=0.5).sites[0].train).ids)
    folder([f"q{index}_a.png" for index in range(20)])
    assert trained <= set(Samples(prepare(root, group="^([^_]+)_", holdout=0.5).sites[0].train).ids)


def test_a_cache_trains_after_the_source_is_deleted_and_from_a_copy_of_its_folder(prepare, folder, tmp_path, labels):
    root = folder(CLASSES)
    first = prepare(root)
    x, known = pixels(first.sites[0].train), labels(first)
    shutil.rmtree(root)
    assert "is gone" in said(prepare(root))
    assert prepare(root, spec=first.spec).fingerprint == prepare(tmp_path / "cache").fingerprint == first.fingerprint
    shutil.copytree(next((tmp_path / "cache").glob("*/prepared/[!.]*")), tmp_path / "shipped")
    shutil.rmtree(tmp_path / "cache")
    shipped = prepare(tmp_path / "shipped", cache="elsewhere")
    np.testing.assert_array_equal(pixels(shipped.sites[0].train), x)
    assert labels(shipped) == known
    with pytest.raises(InputError, match="was prepared as"):
        prepare(tmp_path / "shipped", image_size=8)
    next((tmp_path / "shipped").glob("*.bin")).write_bytes(b"cut short")
    with pytest.raises(InputError, match="should have"):
        prepare(tmp_path / "shipped")


def test_every_unreadable_file_is_named_and_can_be_skipped(prepare, folder):
    root = folder(FLAT)
    (root / "00.png").write_bytes((root / "00.png").read_bytes()[:200])
    (root / "empty.jpg").touch()
    (root / "text.png").write_text("not a picture")
    (root / "link.png").symlink_to(root / "nowhere")
    with pytest.raises(InputError, match="4 files cannot be read") as caught:
        prepare(root)
    assert all(name in str(caught.value) for name in ("00.png", "empty.jpg", "text.png", "link.png"))
    data = prepare(root, on_unreadable="skip")
    assert data.sites[0].train.count + data.sites[0].holdout.count == 29
    assert "Skipped 4 files" in said(data)


def test_clutter_and_folder_loops_change_nothing(prepare, folder):
    root = folder(CLASSES)
    clean = prepare(root).fingerprint
    for name in ("cat/._01.png", "__MACOSX/a.png", ".ipynb_checkpoints/a.png", "Thumbs.db", "notes.txt", "out.npz"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(b"clutter")
    (root / "cat/loop").symlink_to(root)
    (root / "cat/01.png").rename(root / "cat/КОТ 1.PNG")
    assert prepare(root).fingerprint == clean


def test_a_stored_models_spec_and_rule_decide_everything(prepare, folder, names):
    root = folder(FLAT)
    trained = prepare(root, image_size=8, channels=1, holdout=0.4)
    again = prepare(folder(["more.png"], first_seed=50), spec=trained.spec, rule=trained.holdout_rule)
    assert (again.spec, again.holdout_rule) == (trained.spec, trained.holdout_rule)
    assert set(names(again.sites[0].holdout)) - {"more.png"} == set(names(trained.sites[0].holdout))


def test_named_sites_share_one_spec_and_one_class_list(prepare, folder, labels):
    north = folder([f"{name}/{index}.png" for name in ("cat", "owl") for index in range(8)], "north")
    south = folder([f"{name}/{index}.png" for name in ("dog", "owl") for index in range(8, 20)], "south", 100)
    data = prepare(federation={"sites": {"north": {"source": str(north)}, "01": {"source": str(south)}}})
    assert [site.name for site in data.sites] == ["north", "01"]
    assert data.targets[0].classes == ("cat", "dog", "owl")
    assert len(labels(data)) == 40
    assert all(name.startswith(label) for name, label in labels(data).items())
    pooled = np.concatenate([pixels(site.train) for site in data.sites])
    np.testing.assert_allclose(data.spec.std, pooled.std((0, 2, 3)), rtol=1e-4)
    assert data.reference is None


def test_subset_and_reference_are_seeded_shares_of_the_training_samples(prepare, folder):
    root = folder(FLAT)
    whole = set(Samples(prepare(root).sites[0].train).ids)
    options = {"subset_frac": 0.5, "federation": {"screening": {"reference_samples": 5}}}
    first, same, other = (prepare(root, seed=seed, **options) for seed in (0, 0, 1))
    half = set(Samples(first.sites[0].train).ids)
    assert len(half) == round(len(whole) / 2)
    assert set(Samples(first.reference).ids) < half < whole
    assert first.reference.count == 5
    assert first.sites == same.sites != other.sites


def test_identical_blank_images_leave_a_usable_spec_or_a_clear_error(prepare, tmp_path):
    np.save(tmp_path / "blank.npy", np.full((20, 8, 8), 77, np.uint8))
    data = prepare(tmp_path / "blank.npy", holdout=1e-6)
    assert (data.sites[0].train.count, data.spec.std) == (1, (1.0,))
    assert "Too few images are held out (0)" in said(data)
    with pytest.raises(InputError, match="none is left to train on"):
        prepare(tmp_path / "blank.npy", holdout=0.999999)


@pytest.mark.parametrize(("name", "message"), [(None, "--data"), ("absent", "no such file"), (".", "no files at all")])
def test_no_data_is_said_plainly(prepare, tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        prepare(name and tmp_path / name)


def test_runs_that_share_a_cache_decode_once(prepare, folder):
    root = folder(FLAT)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(prepare, [root] * 4))
    assert len({data.sites for data in results}) == 1
    assert sum("30 files decoded" in said(data) for data in results) == 1


KILLED_AT_A_SYNC = """
import os, sys
from pathlib import Path
from jepaflow.configs.schema import Config
from jepaflow.tasks.data.prepare import prepare_data

countdown = iter(range(int(sys.argv[3]), -99, -1))
os.fsync = lambda _: next(countdown) or os.kill(os.getpid(), 9)
prepare_data(Config(data={"source": sys.argv[1]}), Path(sys.argv[2]))
sys.exit("torch" in sys.modules)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("sync", "status"), [(2, -signal.SIGKILL), (6, -signal.SIGKILL), (99, 0)])
def test_a_kill_leaves_nothing_half_made_and_torch_is_never_loaded(prepare, folder, tmp_path, sync, status):
    root, cache = folder(CLASSES), tmp_path / "cache"
    assert subprocess.run([sys.executable, "-c", KILLED_AT_A_SYNC, root, cache, str(sync)]).returncode == status
    assert bool(list(cache.rglob(".partial"))) == bool(status)
    after, clean = prepare(root), prepare(root, cache="clean")
    np.testing.assert_array_equal(pixels(after.sites[0].train), pixels(clean.sites[0].train))
    assert not list(cache.rglob(".partial"))


def test_a_selection_that_was_deleted_says_so(prepare, folder):
    train = prepare(folder(FLAT)).sites[0].train
    Path(train.path).unlink()
    with pytest.raises(InputError, match="no longer in the cache"):
        Samples(train)


def test_a_prepared_copy_stands_in_only_for_a_model_that_crops_as_it_was_cropped(prepare, folder, tmp_path):
    root = folder([f"{place}.png" for place in range(12)])
    stretched = prepare(root).spec
    cropped = stretched.model_copy(update={"resize": Resize(keep_aspect=True, crop_pct=0.75)})
    made = [prepare(root, spec=spec).sites[0].train for spec in (stretched, cropped)]
    shutil.rmtree(root)
    assert made[0] != made[1]
    assert [prepare(root, spec=spec).sites[0].train for spec in (stretched, cropped)] == made
    with pytest.raises(InputError, match="not cropped as this model needs"):
        prepare(root, spec=stretched.model_copy(update={"resize": Resize(crop_pct=0.5)}))
