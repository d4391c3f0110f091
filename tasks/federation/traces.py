"""Each site's training trace over the whole run."""

from collections.abc import Sequence

from jepaflow.configs.workspace import RunFolder
from jepaflow.tasks.faults.trace import Trace


class SiteTraces:
    """Joins the sites' traces round by round, in the same way for an unbroken run and a resumed one."""

    def __init__(self, folder: RunFolder, names: Sequence[str]) -> None:
        self._folder, self._names = folder, names
        self._traces: dict[str, Trace] = {}
        self._rounds = 0

    def through(self, last_round: int) -> dict[str, Trace]:
        for number in range(self._rounds + 1, last_round + 1):
            for site, name in enumerate(self._names):
                if (path := self._folder.trace(site, number)).exists():
                    so_far = [self._traces[name]] if name in self._traces else []
                    self._traces[name] = Trace.join([*so_far, Trace.load(path)])
            self._rounds = number
        return {name: self._traces[name] for name in self._names if name in self._traces}
