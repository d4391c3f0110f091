"""What the coordinator needs of whatever runs the sites' work."""

from typing import Protocol, TypeVar

from jepaflow.configs.section import Value

Reply = TypeVar("Reply", bound=Value)


class SiteFailure(Exception):
    """A site's work ended without a reply. `reason` is `crash`, `hang` or `error`."""

    def __init__(self, reason: str, evidence: str) -> None:
        super().__init__(evidence)
        self.reason, self.evidence = reason, evidence


class Placement(Protocol):
    def call(self, job: str, request: Value, reply: type[Reply], deadline: float | None, site: str = "") -> Reply:
        """Run a job at the named site. Stop it if it passes `deadline` seconds or, without one, shows no sign of life.

        Many threads call this at once.
        """

    def limit(self, workers: int) -> None:
        """How many jobs the coordinator's own machine can take at once."""

    def close(self) -> None:
        """Stop all work. Closing twice is harmless."""
