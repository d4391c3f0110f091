"""Training on several ranks. The process that does the site's work is rank 0, and orders the others.

They all run the same steps; the others' results are thrown away. Between rounds they wait, since a start takes seconds.
"""

import contextlib
import pkgutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import distributed, nn

from jepaflow.configs.support.retries import patience
from jepaflow.models.statistics.distributed import RankLost, sharing
from jepaflow.tasks.training.device import device_here
from jepaflow.tasks.training.distributed.process_group import Link, Message, ProcessGroup, current_crew

# Seconds that a rank may take to start and to load a round, beyond an outage of the store.
LONGEST_START = 600.0
# Seconds after its own end that rank 0 waits to hear how the others ended.
LAST_WORDS = 30.0
POLL_SECONDS = 0.01

# torch has one default group to a process.
_LEADING = threading.Lock()


class RankFailure(Exception):
    """`died` tells a process that is gone from one that raised."""

    def __init__(self, evidence: str, *, died: bool) -> None:
        super().__init__(evidence)
        self.died = died


@dataclass(frozen=True)
class RankContext:
    """A rank's place. `local` is its number on its own machine, and `join` holds the group open."""

    local: int = 0
    join: Callable[[torch.device], AbstractContextManager[None]] | None = None

    def device(self, first: str) -> torch.device:
        """Ranks take the GPUs from `first` on."""
        device = device_here(first)
        if not self.join or device.type != "cuda":
            return device
        torch.cuda.set_device(index := (device.index or 0) + self.local)
        return torch.device("cuda", index)

    @contextlib.contextmanager
    def sharing(self, model: nn.Module) -> Iterator[None]:
        """Inside this, all ranks must do the same with `model`."""
        with contextlib.ExitStack() as stack:
            if self.join:
                stack.enter_context(self.join(next(model.parameters()).device))
                stack.enter_context(sharing(model))
            yield


def lead(job: str, order: str, ranks: int, heartbeat: Callable[[], None]) -> RankContext:
    """Rank 0's seat. On its `sharing`, the others call `job`, a "module:function", with `order` and their own seats.

    The job returns the text of its error, if any. The loss of a rank raises RankFailure here.
    """

    @contextlib.contextmanager
    def join(device: torch.device) -> Iterator[None]:
        with _LEADING, (crew := current_crew(ranks)).summoned({"job": job, "order": order}) as store:
            done = False
            try:
                heard = _hear(crew, LONGEST_START + patience(), heartbeat, "ready")
                if not _all_say(heard, "ready"):
                    raise _failure(heard, "it never became ready")
                _open_group(store, 0, ranks, device)
                yield
                # No rank closes its connections until all are through their last exchange.
                done = _all_say(_hear(crew, LAST_WORDS, heartbeat, "done"), "done")
            except RankLost as lost:
                raise _failure(_hear(crew, LAST_WORDS, heartbeat, "lost"), str(lost)) from None
            finally:
                if not done:
                    crew.disband()
                _close_group()

    return RankContext(join=join) if ranks > 1 else RankContext()


def follow(link: Link) -> None:
    """The life of a rank other than 0."""
    for message in link.orders():
        _close_group()

        @contextlib.contextmanager
        def join(device: torch.device, message: Message = message) -> Iterator[None]:
            link.say({"ready": True})
            _open_group(link.store(message), link.rank, link.ranks, device)
            yield

        try:
            error = pkgutil.resolve_name(message["job"])(message["order"], RankContext(link.local, join))
            ending: Message = {"error": error} if error else {"done": True}
        except RankLost:
            ending = {"lost": True}
        except Exception as raised:
            ending = {"error": f"{type(raised).__name__}: {raised}"}
        link.say(ending)
        if "done" not in ending:
            _close_group()  # which frees the ranks that wait for this one
    _close_group()


def _open_group(store: distributed.Store, rank: int, ranks: int, device: torch.device) -> None:
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)


def _close_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _hear(crew: ProcessGroup, seconds: float, heartbeat: Callable[[], None], expected: str) -> dict[int, Message]:
    """Each rank's next message, or an empty one. The first that is not as `expected` ends the wait."""
    heard: dict[int, Message] = {rank: {} for rank in range(1, crew.ranks)}
    began = beat = time.monotonic()
    while (now := time.monotonic()) < began + seconds:
        heard = {rank: message or crew.hear(rank) for rank, message in heard.items()}
        if all(heard.values()) or any(message and expected not in message for message in heard.values()):
            break
        if now > beat + 1:
            beat = now
            heartbeat()
        time.sleep(POLL_SECONDS)
    return heard


def _all_say(heard: dict[int, Message], word: str) -> bool:
    return all(word in message for message in heard.values())


def _failure(heard: dict[int, Message], otherwise: str) -> RankFailure:
    for rank, message in heard.items():
        if cause := message.get("died") or message.get("error"):
            return RankFailure(f"rank {rank}: {cause}", died="died" in message)
    return RankFailure(f"a rank was lost: {otherwise}", died=True)
