"""Turning tensors into data shards, parity shards and a manifest, a stripe at a time."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

from jepaflow.configs.sharding import ShardingConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.sharding.header import Header
from jepaflow.tasks.sharding.layout import STRATEGIES, PlacedTensor
from jepaflow.tasks.sharding.manifest import MAX_MANIFEST_BYTES, Manifest, first_problem
from jepaflow.tasks.sharding.parity import block_bytes, parity_blocks
from jepaflow.tasks.sharding.specs import Bytes, Read, TensorSpec, hash_weights

Span = tuple[str | None, int, int]  # a tensor's name, or None for the shard's header; offset; size


def _spans(tensors: Mapping[str, PlacedTensor], headers: Sequence[Header]) -> list[list[Span]]:
    """What each data shard is made of, from its first byte to its last."""
    pieces: list[dict[str, list[Span]]] = [{name: [] for name in header.specs} for header in headers]
    for name, tensor in tensors.items():
        for run in tensor.runs():
            pieces[run.shard][name].append((name, run.in_tensor, run.size))
    return [
        [(None, 0, len(header.content)), *(span for piece in shard.values() for span in piece)]
        for header, shard in zip(headers, pieces, strict=True)
    ]


def _blocks(header: Header, spans: Iterable[Span], read: Read, block: int) -> Iterator[Bytes]:
    """A data shard in blocks of one size, but for the last."""
    parts: list[Bytes] = []
    room = block
    for name, offset, left in spans:
        while left:
            size = min(left, room)
            parts.append(header.content[offset : offset + size] if name is None else read(name, offset, size))
            offset, left, room = offset + size, left - size, room - size
            if room == 0:
                yield parts[0] if len(parts) == 1 else b"".join(parts)
                parts, room = [], block
    if parts:
        yield b"".join(parts)


def _unhashed(specs: Mapping[str, TensorSpec], layout: ShardingConfig, metadata: Mapping[str, str]) -> Manifest:
    """The manifest with zeros for its hashes: what no reader would accept is refused before any work is done."""
    zeros = "0" * 64
    try:
        manifest = Manifest(
            format=1,
            weights_hash=zeros,
            strategy=layout.strategy,
            data=(zeros,) * layout.shards,
            parity=(zeros,) * layout.parity,
            metadata=dict(metadata),
            tensors=STRATEGIES[layout.strategy](specs, layout.shards),
        )
        if len(manifest.content) > MAX_MANIFEST_BYTES:
            raise ValueError(f"their manifest would be over the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
    except ValueError as error:
        raise InputError(f"These tensors cannot be sharded: {first_problem(error)}.") from error
    return manifest


def write_shards(
    specs: Mapping[str, TensorSpec],
    read: Read,
    layout: ShardingConfig,
    metadata: Mapping[str, str],
    writes: Sequence[Callable[[Bytes], object]],
) -> Manifest:
    """`writes` receive the data shards, then the parity shards. The manifest is the caller's to write, last."""
    plan = _unhashed(specs, layout, metadata)
    pool = ThreadPoolExecutor(1)  # hashing is most of the work, and runs outside the interpreter's lock
    weights_hash = pool.submit(hash_weights, specs, read)
    pool.shutdown(wait=False)
    shards = [
        _blocks(header, spans, read, block_bytes(layout.shards))
        for header, spans in zip(plan.headers, _spans(plan.tensors, plan.headers), strict=True)
    ]
    digests = [hashlib.sha256() for _ in writes]
    for stripe in zip_longest(*shards, fillvalue=b""):
        for block, digest, write in zip([*stripe, *parity_blocks(stripe, layout.parity)], digests, writes, strict=True):
            digest.update(block)
            write(block)
    sums = [digest.hexdigest() for digest in digests]
    hashes = {"weights_hash": weights_hash.result(), "data": sums[: layout.shards], "parity": sums[layout.shards :]}
    return Manifest(**{field: getattr(plan, field) for field in Manifest.model_fields} | hashes)
