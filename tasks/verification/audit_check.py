"""One thing that an audit looked at."""

from typing import Literal

from jepaflow.configs.section import Value


class Check(Value):
    """`noted` is amiss, but just as the journal has it; `skipped` could not be checked. Only `altered` fails."""

    subject: str
    result: Literal["intact", "noted", "skipped", "altered"]
    round: int | None = None
    site: str | None = None
    detail: str = ""

    def __str__(self) -> str:
        place = [] if self.round is None else [f"round {self.round}"]
        place += [self.site] if self.site else []
        return f"{self.result}: {', '.join([*place, self.subject])}: {self.detail}"
