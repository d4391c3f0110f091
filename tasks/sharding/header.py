"""The head of a safetensors file: eight bytes of length, then JSON that says where each tensor lies.

The safetensors library reads and writes whole tensors. With the header alone, tensors of any size can be streamed.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import BinaryIO

from pydantic import BaseModel, Field
from pydantic_core import from_json

from jepaflow.tasks.sharding.specs import BITS, FOREIGN_DTYPES, Count, TensorSpec

METADATA_KEY = "__metadata__"
LENGTH_BYTES = 8
MAX_HEADER_BYTES = 16 << 20  # about 130,000 tensors in one file


@dataclass(frozen=True)
class Header:
    """`offsets` count from the start of the file; `size` is the whole file's."""

    content: bytes
    specs: Mapping[str, TensorSpec]
    offsets: Mapping[str, int]
    metadata: Mapping[str, str]
    size: int


class _Entry(TensorSpec):
    data_offsets: tuple[Count, Count]


class _Listing(BaseModel):
    metadata: dict[str, str] = Field(alias=METADATA_KEY, fail_fast=True)
    tensors: dict[str, _Entry] = Field(fail_fast=True)


def build_header(specs: Mapping[str, TensorSpec], metadata: Mapping[str, str]) -> Header:
    """Wider dtypes go first, so that every tensor is aligned. A dtype that safetensors lacks is listed as bytes."""
    ordered = dict(sorted(specs.items(), key=lambda item: -BITS[item[1].dtype]))
    listing: dict[str, object] = {METADATA_KEY: dict(metadata)} if metadata else {}
    starts, end = {}, 0
    for name, spec in ordered.items():
        dtype, shape = spec.dtype, spec.shape
        if dtype in FOREIGN_DTYPES:
            dtype, shape = "U8", (*shape, BITS[dtype] // 8)
        starts[name], end = end, end + spec.nbytes
        listing[name] = {"dtype": dtype, "shape": shape, "data_offsets": [starts[name], end]}
    text = json.dumps(listing, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    content = len(text).to_bytes(LENGTH_BYTES, "little") + text
    offsets = {name: len(content) + start for name, start in starts.items()}
    return Header(content, ordered, offsets, metadata, len(content) + end)


def read_header(file: BinaryIO, size: int) -> Header:
    """Raises ValueError unless the tensors fill the `size` bytes of the file exactly."""
    prefix = file.read(LENGTH_BYTES)
    length = int.from_bytes(prefix, "little")
    if LENGTH_BYTES + length > size:
        raise ValueError("it does not begin with the length of a header")
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"its header is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
    content = prefix + file.read(length)
    try:
        tree = from_json(content[LENGTH_BYTES:])
    except ValueError as error:
        raise ValueError(f"its header is not JSON: {error}") from error
    if not isinstance(tree, dict):
        raise ValueError("its header is not a JSON object")
    listing = _Listing.model_validate({METADATA_KEY: tree.pop(METADATA_KEY, None) or {}, "tensors": tree})
    specs, offsets, end = {}, {}, 0
    for name, entry in sorted(listing.tensors.items(), key=lambda item: item[1].data_offsets):
        if entry.data_offsets != (end, end + entry.nbytes):
            raise ValueError(f"the offsets of {name[:80]!r} do not fit its shape and its neighbours")
        specs[name], offsets[name] = entry, len(content) + end
        end += entry.nbytes
    if len(content) + end != size:
        raise ValueError(f"it has {size:,} bytes, and its header describes {len(content) + end:,}")
    return Header(content, specs, offsets, listing.metadata, size)
