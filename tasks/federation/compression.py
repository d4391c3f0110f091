"""Shrinking a site's delta. What a round leaves out is kept at the site and added to the next (error feedback).

Stich et al., 2018: Sparsified SGD with Memory.

Both schemes see the delta as one vector, its tensors in the order of their names. The arithmetic is NumPy's, so
that the payload does not depend on the thread count.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from jepaflow.configs.federation import FederationConfig

Tensors = Mapping[str, Tensor]
Arrays = dict[str, np.ndarray]
Form = Mapping[str, tuple[tuple[int, ...], torch.dtype | None]]  # None is any float of 16 bits or more

LEVELS = 127  # of int8 on each side of zero
BLOCK = (
    256  # values that share their scales: a quarter of a bit each at most, and an outlier coarsens only its own block
)


def _in_blocks(values: np.ndarray) -> np.ndarray:
    return np.pad(values, (0, -len(values) % BLOCK)).reshape(-1, BLOCK)


def _to_int8(values: np.ndarray) -> Arrays:
    """A value that is not finite makes its block's scale so, and with it the whole block."""
    blocks = _in_blocks(values)
    scales = np.abs(blocks).max(axis=1) / np.float32(LEVELS)
    with np.errstate(invalid="ignore", divide="ignore"):
        levels = np.nan_to_num(np.rint(blocks / scales[:, None])).clip(-LEVELS, LEVELS)
    return {"values": levels.astype(np.int8).ravel()[: len(values)], "scales": scales}


def _from_int8(payload: Arrays, count: int) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        return payload["values"] * np.repeat(payload["scales"], BLOCK)[:count]


def _to_two_bits(values: np.ndarray) -> Arrays:
    """A sign, and whether the size is above its block's mean; each of the two halves is sent as its own mean size.

    The largest entries are much of a size, so this loses little of them, and buys nearly twice as many as int8 would.
    """
    sizes, blocks = np.abs(values).astype(np.float64), np.arange(len(values)) // BLOCK
    above = sizes > (np.bincount(blocks, sizes) / np.bincount(blocks))[blocks]
    halves, count = 2 * blocks + above, 2 * (blocks[-1] + 1)
    scales = np.bincount(halves, sizes, count) / np.bincount(halves, minlength=count).clip(min=1)
    return {"values": np.packbits(np.stack([values < 0, above])), "scales": scales.astype(np.float32)}


def _from_two_bits(payload: Arrays, count: int) -> np.ndarray:
    negative, above = np.unpackbits(payload["values"], count=2 * count).reshape(2, count)
    sizes = payload["scales"][2 * (np.arange(count) // BLOCK) + above]
    return np.where(negative, -sizes, sizes)


def _largest(vector: np.ndarray, count: int) -> np.ndarray:
    """The ascending positions of so many entries of the greatest size; NaN comes first, and ties go to the earlier."""
    sizes = np.where(np.isnan(vector), np.inf, np.abs(vector))
    threshold = np.partition(sizes, -count)[-count]
    chosen = sizes > threshold
    chosen[np.flatnonzero(sizes == threshold)[: count - chosen.sum()]] = True
    return np.flatnonzero(chosen)


def _kept(size: int, config: FederationConfig) -> int:
    return size if config.compression == "int8" else min(size, max(1, round(config.topk * size)))


def _low_bits(size: int, count: int) -> int:
    return (size // count).bit_length() - 1


def _encode_positions(positions: np.ndarray, size: int) -> np.ndarray:
    """Elias–Fano: each position's low bits as they are, then the gaps between the high parts in unary.

    At most 2 + log₂(size / count) bits a position, within a bit of the least possible.
    """
    count = len(positions)
    width = _low_bits(size, count)
    low = (positions[:, None] >> np.arange(width)) & 1
    high = np.zeros(count + (size >> width), np.uint8)
    high[(positions >> width) + np.arange(count)] = 1
    return np.packbits(np.concatenate([low.astype(np.uint8).ravel(), high]))


def _decode_positions(code: np.ndarray, size: int, count: int) -> np.ndarray:
    width = _low_bits(size, count)
    bits = np.unpackbits(code)
    low = (bits[: count * width].reshape(count, width).astype(np.int64) << np.arange(width)).sum(axis=1)
    ones = np.flatnonzero(bits[count * width :])
    if len(ones) != count:
        raise ValueError(f"the payload has {len(ones)} positions for {count} values")
    positions = ((ones - np.arange(count)) << width) | low
    if positions[-1] >= size or (np.diff(positions) <= 0).any():
        raise ValueError("the payload's positions are out of range, out of order or repeated")
    return positions


def _payload_form(size: int, count: int) -> Form:
    """Every length follows from the model and the config, so a payload cannot ask for memory."""
    blocks = math.ceil(count / BLOCK)
    if count == size:
        return {"values": ((count,), torch.int8), "scales": ((blocks,), torch.float32)}
    width = _low_bits(size, count)
    return {
        "values": ((math.ceil(2 * count / 8),), torch.uint8),
        "scales": ((2 * blocks,), torch.float32),
        "positions": ((math.ceil((count * (width + 1) + (size >> width)) / 8),), torch.uint8),
    }


def _check(payload: Tensors, expected: Form) -> None:
    if odd := payload.keys() ^ expected.keys():
        raise ValueError(f"the payload {'lacks' if min(odd) in expected else 'has an unknown'} {min(odd)[:80]!r}")
    for name, (shape, dtype) in expected.items():
        tensor = payload[name]
        if tensor.shape != shape:
            raise ValueError(f"the payload's {name!r} has shape {list(tensor.shape)}, not {list(shape)}")
        if not (tensor.dtype == dtype if dtype else tensor.is_floating_point() and tensor.itemsize > 1):
            raise ValueError(f"the payload's {name!r} has dtype {tensor.dtype}")


def compress(
    delta: Tensors, residual: Tensors, config: FederationConfig
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The payload, and the residual to pass in next time; it is {} at first."""
    if config.compression == "none" or not any(tensor.numel() for tensor in delta.values()):
        return dict(delta), {}
    owed = {name: delta[name].detach().cpu().float() + residual.get(name, 0.0) for name in sorted(delta)}
    vector = torch.cat([tensor.flatten() for tensor in owed.values()]).numpy()
    count = _kept(len(vector), config)
    if count == len(vector):
        arrays = _to_int8(vector)
    else:
        positions = _largest(vector, count)
        arrays = _to_two_bits(vector[positions]) | {"positions": _encode_positions(positions, len(vector))}
    payload = {name: torch.from_numpy(array) for name, array in arrays.items()}
    sent = decompress(payload, {name: tensor.shape for name, tensor in owed.items()}, config)
    # What is not finite has been reported in this payload; kept, it would spoil every later round too.
    return payload, {name: (owed[name] - sent[name]).nan_to_num(0.0, 0.0, 0.0) for name in owed}


def decompress(payload: Tensors, shapes: Mapping[str, torch.Size], config: FederationConfig) -> dict[str, Tensor]:
    """The delta, in float32 if it was compressed. The payload is not trusted: ValueError says what is wrong."""
    sizes = {name: math.prod(shapes[name]) for name in sorted(shapes)}
    size = sum(sizes.values())
    if config.compression == "none" or size == 0:
        _check(payload, {name: (shape, None) for name, shape in shapes.items()})
        return dict(payload)
    count = _kept(size, config)
    _check(payload, _payload_form(size, count))
    arrays = {name: tensor.numpy() for name, tensor in payload.items()}
    if count == size:
        vector = _from_int8(arrays, count)
    else:
        vector = np.zeros(size, np.float32)
        vector[_decode_positions(arrays["positions"], size, count)] = _from_two_bits(arrays, count)
    parts = torch.from_numpy(vector).split(list(sizes.values()))
    return {name: part.reshape(shapes[name]) for name, part in zip(sizes, parts, strict=True)}
