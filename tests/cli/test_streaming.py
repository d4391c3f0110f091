import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.cli.inference import Counter, write_csv, write_npz

NAMES = st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1), min_size=1, max_size=4)


@given(st.lists(NAMES, min_size=1, max_size=4))
def test_a_streamed_npz_equals_the_joined_chunks(tmp_path_factory, names):
    path, generator = tmp_path_factory.mktemp("npz") / "out.npz", np.random.default_rng(0)
    chunks = [{"names": np.array(each), "tokens": generator.random((3, 2, len(each)), np.float32).T} for each in names]
    write_npz(path, iter(chunks), weights_hash="abc")
    with np.load(path) as written:
        assert (written["weights_hash"], list(path.parent.iterdir())) == ("abc", [path])
        for key in chunks[0]:
            np.testing.assert_array_equal(written[key], np.concatenate([chunk[key] for chunk in chunks]), strict=True)


def test_memory_holds_a_chunk_and_not_the_output(tmp_path, capsys):
    chunks = ({"names": np.array(["a"] * 100), "embeddings": np.ones((100, 500), np.float32)} for _ in range(100))
    tracemalloc.start()
    write_npz(tmp_path / "out.npz", Counter().follow(chunks))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "out.npz").stat().st_size / 8
    assert capsys.readouterr().err.startswith("100 samples")


def test_a_label_is_never_a_formula_and_a_number_stays_one(tmp_path):
    labels = ["-1", "+2.5", "-1+cmd", "@a", "=b"]
    write_csv(tmp_path / "out.csv", [{"label": np.array(labels)}], ())
    assert (tmp_path / "out.csv").read_text().split() == ["label", "-1", "+2.5", "'-1+cmd", "'@a", "'=b"]
