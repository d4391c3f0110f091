"""Reed–Solomon parity over GF(2⁸) with a Cauchy matrix (ISA-L, through pyeclib): any N of N + M blocks give the rest.

The code works on each byte position by itself, so shards are coded a stripe at a time, and the stripe's size is no
part of the format. Neither are pyeclib's fragment headers, which carry the library's version: they are never stored.
"""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

from pyeclib.ec_iface import ECDriver

from jepaflow.tasks.sharding.specs import Bytes

STRIPE_BYTES = 1 << 19  # of all data shards together: small enough to be coded within the CPU's cache
MIN_BLOCK_BYTES = 1 << 15  # with many shards, smaller reads and writes would cost more than the cache saves


def block_bytes(data: int) -> int:
    """How much of each of so many data shards makes one stripe."""
    return max(MIN_BLOCK_BYTES, STRIPE_BYTES // data // MIN_BLOCK_BYTES * MIN_BLOCK_BYTES)


@cache
def _driver(data: int, parity: int) -> ECDriver:
    return ECDriver(k=data, m=parity, ec_type="isa_l_rs_cauchy")


@lru_cache(maxsize=8)
def _fragment_headers(data: int, parity: int, size: int) -> list[bytes]:
    """They depend on the sizes alone, so those of a stripe of zeros serve for any stripe."""
    return [fragment[:-size] for fragment in _driver(data, parity).encode(bytes(data * size))]


def parity_blocks(blocks: Sequence[Bytes], parity: int) -> list[Bytes]:
    """As long as the longest data block; shorter ones count as padded with zeros."""
    if parity == 0:
        return []
    size = max(map(len, blocks))
    stripe = b"".join(part for block in blocks for part in (block, bytes(size - len(block))))
    return [memoryview(fragment)[-size:] for fragment in _driver(len(blocks), parity).encode(stripe)[-parity:]]


def data_blocks(survivors: Mapping[int, bytes], data: int, parity: int, size: int) -> list[Bytes]:
    """All data blocks of a stripe, padded to `size`, from any `data` of its blocks, by position."""
    headers = _fragment_headers(data, parity, size)
    fragments = [headers[index] + block.ljust(size, b"\0") for index, block in survivors.items()]
    stripe = memoryview(_driver(data, parity).decode(fragments))
    return [stripe[index * size : (index + 1) * size] for index in range(data)]
