"""What a command hands back to be printed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

DONE, FAILED, BAD_INPUT, FAILED_CHECKS = 0, 1, 2, 3


@dataclass(frozen=True)
class Result:
    """`data` is what `--json` prints. `text` is for people: a str, printed as it is, or something that rich draws."""

    data: Mapping[str, Any]
    text: Any
    exit_code: int = DONE
