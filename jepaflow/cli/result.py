"""Where a command's result goes: what it hands back to be printed, and a checked `--out`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from jepaflow.configs.support.errors import InputError

DONE, FAILED, BAD_INPUT, FAILED_CHECKS = 0, 1, 2, 3
Repeated = Annotated[tuple[str, ...], Parameter(json_list=False)]


@dataclass(frozen=True)
class Result:
    """`data` is what `--json` prints. `text` is for people: a str, printed as it is, or something that rich draws."""

    data: Mapping[str, Any]
    text: Any
    exit_code: int = DONE


def check_destination(out: Path, input: str | None = None) -> None:
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"--out {out}: must be a file in a folder that exists.")
    if input is not None and out.resolve() == Path(input).resolve():
        raise InputError(f"--out {out}: is the input, which would be lost. Choose another file.")
