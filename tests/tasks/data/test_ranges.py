import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jepaflow.configs.data import DataConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.models.inputs import InputSpec, ValueRange
from jepaflow.tasks.data.cache.hashing import name_of
from jepaflow.tasks.data.images.ranges import choose_range
from jepaflow.tasks.data.images.survey import Survey
from jepaflow.tasks.data.samples import Samples

BYTES = np.random.default_rng(0).integers(0, 256, (6, 8, 8), dtype=np.uint8)
SHARES = BYTES[:, None] / 255
ALL = {"holdout": 1e-6}


@pytest.fixture
def write(tmp_path):
    def write(name, images):
        (tmp_path / name).mkdir()
        for index, image in enumerate(images):
            tifffile.imwrite(tmp_path / name / f"{index}.tif", image)
        return tmp_path / name

    return write


def in_order(samples):
    return np.array([samples[name] for name in sorted(samples)])


def warnings(data):
    return "\n".join(note for note in data.notes if "Warning" in note)


def test_eight_bit_files_keep_the_cache_keys_of_release_one(prepare, write, tmp_path):
    data = prepare(write("bytes", BYTES), **ALL)
    spec = {"kind": "image", "channels": ["grey"], "size": [8, 8], "mean": [], "std": [], "bounds": [0.0, 1.0]}
    layout = {"spec": spec | {"rate": None}, "dtype": "uint8", "settings": {}}
    assert [path.name for path in (tmp_path / "cache/v1/packs").iterdir()] == [name_of(layout)]
    assert data.spec.range is None
    assert not {"range", "exclude", "resize", "tile"} & DataConfig().model_dump().keys()


@pytest.mark.parametrize(
    "coded",
    [BYTES * np.uint16(16), BYTES * np.uint16(15) + 33000, BYTES * np.int16(8) - 1000, BYTES / np.float32(10) - 25],
    ids=["12 bits", "a narrow band", "hounsfield", "decibels"],
)
def test_any_linear_coding_trains_and_embeds_like_bytes(prepare, write, trained, embedded, coded, caplog):
    data = prepare(root := write("coded", coded), **ALL)
    np.testing.assert_allclose(in_order(trained(data)), SHARES, atol=0.04)
    assert any("a guess" in note and "data.range" in note for note in data.notes)
    np.testing.assert_array_equal(embedded(root / "3.tif", data.spec).x[0], trained(data)["3.tif"])
    np.testing.assert_allclose(embedded(BYTES, data.spec).x, SHARES, atol=1e-6)
    assert not warnings(data) + caplog.text


def test_a_stated_range_clips_takes_nan_for_black_and_stays_with_the_model(prepare, write, trained, embedded):
    units = BYTES * np.float32(8) - 1000
    units[0, 0, 0] = np.nan
    data = prepare(root := write("ct", units), range=[-100, 400], **ALL)
    wanted = np.nan_to_num((units[:, None] + 100) / 500).clip(0, 1)
    np.testing.assert_allclose(in_order(trained(data)), wanted, atol=1e-4)
    np.testing.assert_allclose(
        embedded(root, InputSpec.model_validate_json(data.spec.model_dump_json())).x, wanted, atol=1e-4
    )
    assert "Values: NaN is read as black (0.tif)" in data.notes
    assert not warnings(data)


def test_another_range_moves_no_sample_across_the_split_but_renames_its_cached_features(prepare, write, names):
    root = write("ct", BYTES * np.int16(8) - 1000)
    sites = [prepare(root, holdout=0.5, range=span).sites[0] for span in (None, [-1000, 400], [0, 80])]
    assert len({tuple(sorted(names(site.holdout))) for site in sites}) == 1
    assert len({key for site in sites for key in Samples(site.train).ids}) == 3 * sites[0].train.count


def test_a_range_within_bytes_applies_to_a_source_of_bytes(prepare, write, trained):
    data = prepare(write("dim", BYTES // 16), range=[0, 15], **ALL)
    np.testing.assert_allclose(in_order(trained(data)), BYTES[:, None] // 16 / 15, atol=1e-4)


def test_twelve_bits_are_named_until_their_range_is_stated(prepare, write, embedded, caplog):
    spec, root = prepare(write("bytes", BYTES)).spec, write("mixed", [BYTES[0], BYTES[0] * np.uint16(16)])
    embedded(root, spec)
    assert "1 input far darker than what the model saw, as if on another scale (1.tif)" in caplog.text
    caplog.clear()
    np.testing.assert_allclose(embedded(root, spec, range=[0, 4080]).x, SHARES[[0, 0]], atol=1e-4)
    assert not caplog.text


@pytest.mark.parametrize(
    ("training", "stated", "given", "said"),
    [
        (BYTES, None, BYTES * np.uint16(15) + 33000, "far flatter"),
        (BYTES, None, BYTES // 16, "far darker"),
        (BYTES // 16, None, BYTES, "far brighter"),
        (BYTES * np.uint16(16), None, BYTES * np.uint16(257), "far beyond the range 0 to 4095"),
        (BYTES * np.uint16(16), [0, 4095], BYTES * np.uint16(257), "far beyond the range 0 to 4095"),
        (BYTES * np.uint16(16), None, BYTES / 255, "far darker"),
    ],
)
def test_input_far_from_what_the_model_saw_draws_a_warning(
    prepare, write, embedded, caplog, training, stated, given, said
):
    data = prepare(write("train", training), range=stated)
    embedded(given, data.spec, range=stated)
    assert said in caplog.text
    assert warnings(prepare(write("new", given), spec=data.spec, rule=data.holdout_rule, range=stated))


@pytest.mark.parametrize(("white", "bright"), [(1, 1.02), (1, 1.9), (1, 2.5), (1, 900), (255, 300), (255, 70_000)])
def test_one_bright_pixel_changes_only_itself(prepare, write, embedded, white, bright):
    floats = BYTES[0] * np.float32(white / 255)
    floats[0, 0], wanted = bright, SHARES[0].copy()
    wanted[0, 0, 0] = 1
    np.testing.assert_allclose(embedded(floats, prepare(write("bytes", BYTES)).spec).x[0], wanted, atol=1e-4)


def test_hot_pixels_and_no_data_marks_do_not_set_the_range(prepare, write):
    floats = BYTES / np.float32(255)
    floats[0, 0, 0], floats[1, :4] = 900, -9999
    assert prepare(write("floats", floats), **ALL).spec.range.bounds == (0, 1)


def test_a_dark_file_is_on_the_scale_of_its_source_and_is_named(prepare, write, trained, embedded):
    floats = BYTES.astype(np.float32)
    floats[2] /= 255
    data = prepare(root := write("floats", floats), **ALL)
    np.testing.assert_allclose(in_order(trained(data)), floats[:, None] / 255, atol=1e-4)
    assert embedded(root / "2.tif", data.spec).x.max() < 0.01
    assert "1 file (2.tif)" in warnings(data)


@pytest.mark.parametrize("coded", [BYTES * np.uint16(16), BYTES * np.float32(1.5)])
def test_a_model_that_was_trained_on_dim_values_is_still_given_them(prepare, write, embedded, trained, coded, caplog):
    dim, root = coded[:, None] / 65535, write("dim", coded)
    old = InputSpec(kind="image", channels=("grey",), size=(8, 8), mean=(dim.mean(),), std=(dim.std(),))
    np.testing.assert_allclose(embedded(root, old).x, dim, atol=1e-5)
    np.testing.assert_allclose(in_order(trained(prepare(root, spec=old, **ALL))), dim, atol=1e-5)
    assert not caplog.text


def test_training_from_a_published_model_finds_and_keeps_the_datas_range(prepare, write, trained):
    published = InputSpec(kind="image", channels=("grey",), size=(8, 8), mean=(0.45,), std=(0.225,))
    data = prepare(write("deep", BYTES * np.uint16(16)), spec=published, **ALL)
    assert data.spec == published.model_copy(update={"range": ValueRange(low=0, high=4095)})
    np.testing.assert_allclose(in_order(trained(data)), SHARES, atol=0.005)


@pytest.mark.parametrize("other", [BYTES[3:], BYTES[3:] * np.uint16(257)])
def test_a_site_of_another_depth_is_named_until_it_has_its_range(prepare, write, trained, other):
    sites = {"north": {"source": str(write("a", other))}, "south": {"source": str(write("b", BYTES * np.uint16(16)))}}
    assert "of south" in warnings(prepare(federation={"sites": sites}, **ALL))
    sites["south"]["range"] = [0, 4080]
    data = prepare(federation={"sites": sites}, **ALL)
    np.testing.assert_allclose(in_order(trained(data, 0)), SHARES[3:], atol=1e-4)
    np.testing.assert_allclose(in_order(trained(data, 1)), SHARES, atol=1e-4)
    again = prepare(federation={"sites": sites}, spec=data.spec, rule=data.holdout_rule, **ALL)
    assert again.sites == data.sites
    assert not warnings(data)


def test_a_range_that_misses_the_values_draws_a_warning_and_a_falling_one_an_error(prepare, write):
    images = [*(BYTES[:5] + np.float32(500)), BYTES[5] / np.float32(255)]
    assert "far beyond the range 0 to 1" in warnings(prepare(write("a", images), range=[0, 1], **ALL))
    with pytest.raises(ValueError, match="then a higher one"):
        DataConfig(range=[400, -1000])


def test_a_prepared_folder_keeps_its_range_and_refuses_another(prepare, write, tmp_path):
    first = prepare(write("ct", BYTES * np.int16(8) - 1000), range=[-1000, 400])
    assert prepare(tmp_path / "cache").spec == first.spec
    with pytest.raises(InputError, match="another range"):
        prepare(tmp_path / "cache", range=[0, 80])


def test_a_white_figure_on_a_transparent_ground_lies_on_black(tmp_path, embedded):
    Image.fromarray(np.dstack([np.full((8, 8, 3), 255, np.uint8), BYTES[0]])).save(tmp_path / "a.png")
    np.testing.assert_allclose(embedded(tmp_path / "a.png", size=(8, 8)).x[0], SHARES[0], atol=1e-6)


@given(st.floats(-1e6, 1e6), st.floats(1e-3, 1e6))
def test_a_guessed_range_holds_the_values_and_is_at_most_twice_as_wide(low, width):
    found = Survey(1, 8, 1, kind="floats", white=None, low=low, high=low + width, peak=low + width)
    span, slack = choose_range(None, [found], None, training=True), 0.003 * width
    assert span.low - slack <= low < low + width <= span.high + slack
    assert span.high - span.low <= 2.001 * width
