"""What passes between the coordinator and a site in a round. Tensors stay in the store; these hold references."""

from jepaflow.configs.section import Value


class SiteRequest(Value):
    """`state` is the site's private state as of the last round that accepted it; `last_update` is what it last sent."""

    run_folder: str
    site: int
    round: int
    attempt: int = 1
    weights: str
    state: str | None = None
    last_update: str | None = None


class Verdict(Value):
    """Why an update was left out, or a round was not applied. An honest site may earn a `borderline` one by chance."""

    reason: str
    evidence: str
    borderline: bool = False


class SiteReply(Value):
    """Either an `update`, or the `failure` that kept the site from sending one."""

    site: int
    attempt: int
    update: str | None = None
    state: str | None = None
    metrics: dict[str, float] = {}
    seconds: float = 0.0
    failure: Verdict | None = None


class Entry(Value):
    """One site's part in a round, as the journal keeps it. No `rejection` means that its update was accepted.

    `content` is the hash of the update's tensors alone, and `measures` are the numbers that screening judged it by.
    """

    reply: SiteReply
    rejection: Verdict | None = None
    samples: int = 0
    bytes_up: int = 0
    content: str | None = None
    rebuilt: tuple[str, ...] = ()
    measures: dict[str, float] = {}

    @property
    def site(self) -> int:
        return self.reply.site

    @property
    def accepted(self) -> bool:
        return self.rejection is None
