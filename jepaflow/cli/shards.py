"""`jepaflow shards`: any safetensors file as checked shards with parity. Nothing here needs torch."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from cyclopts import App

from jepaflow.cli.result import FAILED_CHECKS, Result
from jepaflow.configs.support.errors import InputError

if TYPE_CHECKING:
    from jepaflow.tasks.sharding.manifest import Manifest

app = App(name="shards", help="Split a safetensors file into shards with parity; verify, repair or join them.")


def _described(manifest: "Manifest") -> dict[str, Any]:
    return {
        "ref": manifest.ref,
        "weights_hash": manifest.weights_hash,
        "strategy": manifest.strategy,
        "shards": len(manifest.data),
        "parity": len(manifest.parity),
        "tensors": len(manifest.tensors),
        "data_bytes": manifest.data_bytes,
        "stored_bytes": manifest.stored_bytes,
    }


def _reported(work: Callable[[], tuple["Manifest", tuple[str, ...]]], intact: str, status: str, text: str) -> Result:
    """`status` and `text` are for damage within the parity; the text is followed by the shards' names."""
    from jepaflow.tasks.sharding.manifest import ShardError

    try:
        manifest, damaged = work()
    except ShardError as error:
        print(f"error: {error}", file=sys.stderr)
        return Result({"status": "unrecoverable", "damaged": error.damaged, "error": str(error)}, None, FAILED_CHECKS)
    data = {"status": status if damaged else "intact", "damaged": damaged} | _described(manifest)
    verdict = f"{text} {', '.join(damaged)}" if damaged else intact
    return Result(data, f"{verdict}\nweights_hash {manifest.weights_hash}")


@app.command
def split(
    file: Path,
    directory: Path,
    /,
    *,
    strategy: Literal["layer_wise", "tensor_parallel"] = "layer_wise",
    shards: int = 4,
    parity: int = 1,
) -> Result:
    """Split FILE into data shards, parity shards and a manifest in DIRECTORY.

    Args:
        file: A safetensors file.
        directory: Where the shards go. It is created if need be.
        strategy: Whole layers balanced by bytes, or large tensors cut along an axis.
        shards: Data shards.
        parity: Parity shards: so many lost or damaged shards can be rebuilt.
    """
    from jepaflow.configs.sharding import MAX_PARITY, MAX_SHARDS, ShardingConfig
    from jepaflow.tasks.sharding import files

    for flag, value, least, most in (("--shards", shards, 1, MAX_SHARDS), ("--parity", parity, 0, MAX_PARITY)):
        if not least <= value <= most:
            raise InputError(f"{flag} {value}: choose a number from {least} to {most}.")
    manifest = files.split(file, directory, ShardingConfig(strategy=strategy, shards=shards, parity=parity))
    return Result(
        _described(manifest) | {"files": manifest.names},
        f"{directory}: {len(manifest.tensors)} tensors in {shards} data and {parity} parity shards, "
        f"{manifest.stored_bytes:,} bytes.\nweights_hash {manifest.weights_hash}",
    )


@app.command
def verify(directory: Path, /) -> Result:
    """Check every shard against the manifest. Exits 3 if more are lost or damaged than the parity can rebuild.

    Args:
        directory: A folder of shards.
    """
    from jepaflow.tasks.sharding import files

    damaged = "Lost or damaged, and `jepaflow shards repair` can rebuild:"
    return _reported(lambda: files.verify(directory), "Every shard is intact.", "repairable", damaged)


@app.command
def repair(directory: Path, /) -> Result:
    """Rebuild lost or damaged shards in place.

    Args:
        directory: A folder of shards.
    """
    from jepaflow.tasks.sharding import files

    return _reported(lambda: files.repair(directory), "Every shard is intact.", "repaired", "Rebuilt:")


@app.command
def join(directory: Path, file: Path, /) -> Result:
    """Put the tensors together again, from parity where need be. The shards are left as they are.

    Args:
        directory: A folder of shards.
        file: The safetensors file to write.
    """
    from jepaflow.tasks.sharding import files

    damaged = f"Wrote {file}. Lost or damaged, and `jepaflow shards repair` can rebuild:"
    return _reported(lambda: files.join(directory, file), f"Wrote {file}.", "repairable", damaged)
