from hypothesis import given
from hypothesis import strategies as st

from jepaflow.tasks.sharding.parity import data_blocks, parity_blocks


def test_it_is_the_code_that_release_0_1_0_stored():
    found = parity_blocks([b"jepaflow", b"\xff\x00\x80parit", b"short"], 3)
    assert [bytes(block).hex() for block in found] == ["a44bf49ee81d9f17", "cab9f901cd01cf3b", "dc2cae29838eb506"]


@given(st.lists(st.binary(min_size=1, max_size=20), min_size=1, max_size=12), st.integers(1, 5), st.data())
def test_any_n_blocks_give_the_data_back(blocks, parity, data):
    stored, size = [*blocks, *map(bytes, parity_blocks(blocks, parity))], max(map(len, blocks))
    kept = data.draw(st.permutations(range(len(stored))))[: len(blocks)]
    found = data_blocks({index: stored[index] for index in kept}, len(blocks), parity, size)
    assert list(map(bytes, found)) == [block.ljust(size, b"\0") for block in blocks]
