"""A site's record of each request that it has answered, which is how it knows one that comes again."""

import contextlib
import os
import time
from pathlib import Path

from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import refuse_later
from jepaflow.tasks.remote.protocol import Request, Response, Train


class Line(Value):
    """`sent` is the hash of the tensors that left the site, if any did."""

    format: int = 1
    time: float
    order: str
    issued: float
    job: str
    run: str | None = None
    round: int = 0
    outcome: str
    sent: str | None = None


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._answered: set[str] = set()
        self._latest: dict[str | None, tuple[int, float]] = {}
        for text in path.read_bytes().splitlines() if path.exists() else ():
            refuse_later(text, Line.model_fields["format"].default, path)
            with contextlib.suppress(ValueError):  # a line that a crash cut short
                self._remember(Line.model_validate_json(text))

    def has_answered(self, request: Request) -> bool:
        return request.id in self._answered

    def is_overtaken(self, request: Request) -> bool:
        """Whether its run has moved on. Only the coordinator's clock is compared, and only with itself."""
        work = request.work
        return isinstance(work, Train) and (work.round, request.issued) < self._latest.get(work.run, (0, 0.0))

    def record(self, request: Request, response: Response) -> None:
        line = Line(
            time=time.time(),
            order=request.id,
            issued=request.issued,
            outcome=response.failure.reason if response.failure else "done",
            sent=response.trained.update if response.trained else response.sums,
            **request.work.model_dump(include={"job", "run", "round"}),
        )
        with self._path.open("a+b") as file:
            whole = not file.tell() or os.pread(file.fileno(), 1, file.tell() - 1) == b"\n"
            file.write(b"\n" * (not whole) + line.model_dump_json().encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self._remember(line)

    def _remember(self, line: Line) -> None:
        self._answered.add(line.order)
        self._latest[line.run] = max(self._latest.get(line.run, (0, 0.0)), (line.round, line.issued))
