"""Reed–Solomon parity over GF(2⁸) with ISA-L's Cauchy matrix: any N of N + M blocks give the rest.

The code works on each byte position by itself, so shards are coded a stripe at a time, and the stripe's size is no
part of the format. No library that computes this code has wheels for every platform.
"""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

import numpy as np

from jepaflow.tasks.sharding.specs import Bytes

POLYNOMIAL = 0x11D
STRIPE_BYTES = 1 << 19  # of all data shards together: small enough to be coded within the CPU's cache
MIN_BLOCK_BYTES = 1 << 15  # with many shards, smaller reads and writes would cost more than the cache saves


def block_bytes(data: int) -> int:
    """How much of each of so many data shards makes one stripe."""
    return max(MIN_BLOCK_BYTES, STRIPE_BYTES // data // MIN_BLOCK_BYTES * MIN_BLOCK_BYTES)


@cache
def _products() -> np.ndarray:
    """[256, 256], by shifts and additions."""
    table, shifted, factors = np.zeros((256, 256), np.uint8), np.arange(256), np.arange(256)[:, None]
    for bit in range(8):
        table ^= (shifted * (factors >> bit & 1)).astype(np.uint8)
        shifted = shifted << 1 ^ POLYNOMIAL * (shifted >> 7)
    return table


def _inverse(values: np.ndarray) -> np.ndarray:
    return (_products()[values] == 1).argmax(-1).astype(np.uint8)


@cache
def _generator(data: int, parity: int) -> np.ndarray:
    """[data + parity, data]: each block as a combination of the data blocks."""
    cauchy = _inverse(np.arange(data, data + parity)[:, None] ^ np.arange(data))
    return np.concatenate([np.eye(data, dtype=np.uint8), cauchy])


@lru_cache(maxsize=8)
def _decoder(survivors: tuple[int, ...], parity: int) -> np.ndarray:
    """The inverse of the survivors' rows, by Gauss–Jordan elimination."""
    data, times = len(survivors), _products()
    rows = np.concatenate([_generator(data, parity)[list(survivors)], np.eye(data, dtype=np.uint8)], 1)
    for column in range(data):
        pivot = column + int(rows[column:, column].argmax())
        rows[[column, pivot]] = rows[[pivot, column]]
        unit = times[_inverse(rows[column, column]), rows[column]]
        rows ^= times[rows[:, column, None], unit]
        rows[column] = unit
    return rows[:, data:]


def _combined(matrix: np.ndarray, blocks: Sequence[Bytes], size: int) -> list[Bytes]:
    """Blocks that are shorter than `size` count as padded with zeros."""
    sums = np.zeros((len(matrix), size), np.uint8)
    for factors, block in zip(matrix.T, map(bytes, blocks), strict=True):
        for row in np.flatnonzero(factors):
            scaled = block if factors[row] == 1 else block.translate(_products()[factors[row]].data)
            sums[row, : len(block)] ^= np.frombuffer(scaled, np.uint8)
    return [row.data for row in sums]


def parity_blocks(blocks: Sequence[Bytes], parity: int) -> list[Bytes]:
    """As long as the longest data block."""
    return _combined(_generator(len(blocks), parity)[len(blocks) :], blocks, max(map(len, blocks))) if parity else []


def data_blocks(survivors: Mapping[int, bytes], data: int, parity: int, size: int) -> list[Bytes]:
    """All data blocks of a stripe, padded to `size`, from any `data` of its blocks, by position."""
    used = tuple(sorted(survivors)[:data])
    return _combined(_decoder(used, parity), [survivors[index] for index in used], size)
