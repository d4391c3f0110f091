"""Checking `--out` before any work is done."""

from pathlib import Path

from jepaflow.configs.errors import InputError


def check_destination(out: Path, input: str | None = None) -> None:
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"--out {out}: must be a file in a folder that exists.")
    if input is not None and out.resolve() == Path(input).resolve():
        raise InputError(f"--out {out}: is the input, which would be lost. Choose another file.")
