import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.configs.loading import PRESETS, config_yaml, load_config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.yaml_reader import dump_yaml, parse_yaml


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize("preset", PRESETS)
def test_a_printed_config_loads_back_the_same(preset, tmp_path):
    config = load_config(preset, ["name='1e3'", "tracking.tags={no: '010', b: 'yes'}"])
    assert load_config(write(tmp_path / "again.yaml", config_yaml(config))) == config


def test_paths_are_relative_to_the_file_that_gives_them(tmp_path, monkeypatch):
    write(tmp_path / "base" / "base.yaml", "extends: images\ndata: {source: ./scans, labels: {path: l.csv}}")
    child = write(tmp_path / "child.yaml", "extends: base/base.yaml\nfederation: {sites: {a: {source: [x, y]}}}")
    monkeypatch.chdir(tmp_path / "base")
    config = load_config(child, ["data.group={path: g.csv, column: patient}"])
    assert config.data.source == str(tmp_path / "base" / "scans")
    assert config.data.labels.path == str(tmp_path / "base" / "l.csv")
    assert config.data.group.path == str(tmp_path / "base" / "g.csv")
    assert config.federation.sites["a"].source == (str(tmp_path / "x"), str(tmp_path / "y"))


def test_overrides_win_and_leave_their_neighbours():
    config = load_config("digits", ["train.lr=1e-3", "views.crop=false"])
    assert (config.train.lr, config.views.crop) == (0.001, False)
    assert config.train.steps == load_config("digits").train.steps


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = write(tmp_path / "c.yaml", "name: Zürich\r\ntrain:\r\n  lr: 1e-3\r\nviews:\r\n", encoding)
    assert load_config(path) == load_config({"name": "Zürich", "train": {"lr": 0.001}})


@pytest.mark.parametrize(
    "text", ["name:\xa0a\xa0🫀\ntrain:\n\xa0 lr:\xa01", '{"name": "a\\u00a0\\ud83e\\udec0",\n\t"train": {"lr": 1}}']
)
def test_a_config_pasted_from_a_page_or_written_as_json_reads_the_same(tmp_path, text):
    assert load_config(write(tmp_path / "c.yaml", text)) == load_config({"name": "a\xa0🫀", "train": {"lr": 1}})


def test_sites_called_no_and_01_keep_their_names(tmp_path):
    path = write(tmp_path / "c.yaml", "federation: {sites: {no: {source: a}, 01: {source: b}, 1: {source: c}}}")
    assert list(load_config(path).federation.sites) == ["no", "01", "1"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lrr=1", "Did you mean train.lr?"),
        ("lr=1", "Did you mean train.lr?"),
        ("federation.sites={north: {sorce: a}}", "Did you mean federation.sites.north.source?"),
        ("train.steps=0", "train.steps: 0 does not fit"),
        ("train.lr=nan", "train.lr"),
        ("views.crop=[1, 0.5]", "the lower value comes first"),
        ("federation.aggregator=multi_krum", "needs 5 sites a round"),
        ("inject=[{fault: nan, site: 4}]", "there is no site 4"),
        ("name=a/b", "cannot stand in a model URI"),
        ("train.lr", "KEY=VALUE"),
        ("views.rotate=true", "views.rotate: True does not fit: should be a number"),
        ("name=2024", "put it in quotes"),
    ],
)
def test_a_bad_value_is_named_with_its_fix(override, message):
    with pytest.raises(InputError) as caught:
        load_config("digits", [override])
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nname: a\nseed: 2", "line 3: 'seed' is given twice"),
        ("train:\n\tlr: 1", "line 2"),
        ("- a", "mapping"),
        ("extends: c.yaml", "extends itself"),
        ("train.lr: 1", "write it as train: {lr: …}"),
        ("extends: IMAGES", "Did you mean 'images'"),
        ("extends: ~nobody-at-all/c.yaml", "no such config"),
        (r'data: {source: "~\0"}', "NUL character"),
        (r'model: {encoder: "\0/a:b"}', "NUL character"),
        ("extends: imagse", "Did you mean 'images'"),
        ("name: !!python/object/apply:os.getcwd []", "c.yaml"),
        ("a: " + "[" * 3000 + "]" * 3000, "c.yaml"),
        ("a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "values"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_config(write(tmp_path / "c.yaml", text))


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
tricky = st.sampled_from(["no", "01", "1e3", "1:30", "~", "", "2024-01-01", "1_000", ".5"])


@given(st.recursive(scalars | tricky, lambda inner: st.lists(inner) | st.dictionaries(tricky, inner), max_leaves=8))
def test_what_is_dumped_parses_back(value):
    assert parse_yaml(dump_yaml(value), "test") == value


@given(st.text("ab01:-[]{},&*!|>'\"#\n .e<?%", max_size=30))
def test_any_text_is_a_config_or_a_clear_error(text):
    try:
        config = load_config("digits", [f"tracking={text}"])
    except InputError as error:
        assert "tracking" in str(error)
    else:
        assert config.name == "digits"


def test_help_and_config_errors_import_nothing_heavy(tmp_path):
    for arguments, exit_code in ((["--help"], 0), (["run", "--set", "train.lrr=1"], 2), (["config"], 0)):
        command = [sys.executable, "-X", "importtime", "-m", "jepaflow", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
        assert done.returncode == exit_code
        assert "cyclopts" in imported
        assert not imported & {"torch", "mlflow", "prefect", "numpy"}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["klingon", "base64", ""])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(InputError, match=r"data\.signals\.encoding.*not a text encoding"):
        load_config("ecg-ppg", {"data.signals.encoding": name})


def test_an_encoding_is_written_out_only_when_set_so_that_cache_keys_stay():
    settings = {"data.labels": {"path": "/labels.csv"}}
    assert "encoding" not in load_config("ecg-ppg", settings).model_dump_json()
    given = load_config("ecg-ppg", settings | {"data.signals.encoding": "cp1250"})
    assert given.model_dump()["data"]["signals"]["encoding"] == "cp1250"
