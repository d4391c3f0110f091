"""Training on several ranks. The process that does the site's work is rank 0, and leads the others.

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

from jepaflow.configs.support.process import Channel, Message
from jepaflow.configs.support.retries import patience
from jepaflow.models.statistics.distributed import RankLost, sharing
from jepaflow.tasks.training.device import device_here
from jepaflow.tasks.training.distributed.process_group import Link, LocalLink, ProcessGroup, process_group

# Seconds that a rank may take to start and to load a round, beyond an outage of the store.
START_SECONDS = 600.0
# Seconds after its own end that rank 0 waits to learn how the others ended.
FINISH_SECONDS = 30.0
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
    """`local` is the rank's number on its own machine, and `join` holds the group open."""

    local: int = 0
    join: Callable[[torch.device], AbstractContextManager[None]] | None = None

    def device(self, first: str) -> torch.device:
        """Ranks take the GPUs from `first` on."""
        device = device_here(first)
        if not self.join or device.type != "cuda":
            return device
        torch.cuda.set_device(index := (torch.device(first).index or 0) + self.local)
        return torch.device("cuda", index)

    @contextlib.contextmanager
    def sharing(self, model: nn.Module) -> Iterator[None]:
        """Inside this, all ranks must do the same with `model`."""
        with contextlib.ExitStack() as stack:
            if self.join:
                stack.enter_context(self.join(next(model.parameters()).device))
                stack.enter_context(sharing(model))
            yield


def lead(job: str, request: str, ranks: int, heartbeat: Callable[[], None]) -> RankContext:
    """Rank 0's context. On its `sharing`, the others call `job`, a "module:function", with `request` and their own.

    The job returns the text of its error, if any. The loss of a rank raises RankFailure here.
    """

    @contextlib.contextmanager
    def join(device: torch.device) -> Iterator[None]:
        with _LEADING, (group := process_group(ranks)).rendezvous({"job": job, "request": request}) as store:
            done = False
            try:
                replies = _receive_all(group, START_SECONDS + patience(), heartbeat, "ready")
                if not _all_have(replies, "ready"):
                    raise _failure(replies, "it never became ready")
                _open_group(store, 0, ranks, device)
                yield
                # No rank closes its connections until all are through their last exchange.
                replies = _receive_all(group, FINISH_SECONDS, heartbeat, "done")
                # NCCL's calls return before the exchange is made, so none may have told of the loss.
                if any("died" in message for message in replies.values()):
                    raise _failure(replies, "it died")
                done = _all_have(replies, "done")
            except RankLost as lost:
                raise _failure(_receive_all(group, FINISH_SECONDS, heartbeat, "lost"), str(lost)) from None
            finally:
                if not done:
                    group.abort()
                _close_group()

    return RankContext(join=join) if ranks > 1 else RankContext()


def follow(link: Link) -> None:
    """The main loop of a rank other than 0."""
    while message := link.receive():
        _close_group()

        @contextlib.contextmanager
        def join(device: torch.device, message: Message = message) -> Iterator[None]:
            link.send({"ready": True})
            _open_group(link.store(message), link.rank, link.ranks, device)
            yield

        try:
            error = pkgutil.resolve_name(message["job"])(message["request"], RankContext(link.local, join))
            result: Message = {"error": error} if error else {"done": True}
        except RankLost:
            result = {"lost": True}
        except Exception as raised:
            result = {"error": f"{type(raised).__name__}: {raised}"}
        link.send(result)
        if "done" not in result:
            _close_group()  # which frees the ranks that wait for this one
    _close_group()


def follow_parent(parent: Channel, rank: str, ranks: str) -> None:
    follow(LocalLink(parent, int(rank), int(ranks)))


def _open_group(store: distributed.Store, rank: int, ranks: int, device: torch.device) -> None:
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)


def _close_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _receive_all(
    group: ProcessGroup, seconds: float, heartbeat: Callable[[], None], expected: str
) -> dict[int, Message]:
    """Each rank's next message, or an empty one. The first that is not as `expected` ends the wait."""
    replies: dict[int, Message] = {rank: {} for rank in range(1, group.ranks)}
    began = beat = time.monotonic()
    while (now := time.monotonic()) < began + seconds:
        replies = {rank: message or group.receive(rank) for rank, message in replies.items()}
        if all(replies.values()) or any(message and expected not in message for message in replies.values()):
            break
        if now > beat + 1:
            beat = now
            heartbeat()
        time.sleep(POLL_SECONDS)
    return replies


def _all_have(replies: dict[int, Message], key: str) -> bool:
    return all(key in message for message in replies.values())


def _failure(replies: dict[int, Message], otherwise: str) -> RankFailure:
    for rank, message in replies.items():
        if cause := message.get("died") or message.get("error"):
            return RankFailure(f"rank {rank}: {cause}", died="died" in message)
    return RankFailure(f"a rank was lost: {otherwise}", died=True)
