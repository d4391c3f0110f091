"""The processes of the ranks above 0, started by rank 0 or by torchrun, and the messages between them and rank 0.

Rank 0 holds a ProcessGroup, and each other rank a Link.
"""

import atexit
import contextlib
import functools
import json
import os
import queue
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from datetime import timedelta

from torch import distributed

from jepaflow.configs.support.process import Channel, Child, Message, python_command
from jepaflow.configs.support.torchrun import Torchrun

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# Under torchrun, a rank waits for its first request while rank 0 prepares the data, however long that takes.
FOR_EVER = timedelta(days=365)
FOLLOW = "jepaflow.tasks.training.distributed.ranks:follow_parent"


class LocalGroup:
    """Children of rank 0. Messages go through private sockets, and tensors over loopback."""

    def __init__(self, ranks: int) -> None:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, LOOPBACK)
        self.ranks = ranks
        self.children = {rank: Child(python_command(FOLLOW, rank, ranks), own_group=False) for rank in range(1, ranks)}

    @contextlib.contextmanager
    def rendezvous(self, request: Message) -> Iterator[distributed.Store]:
        """Send every rank the request, and hold open the store in which they find each other."""
        with tempfile.TemporaryDirectory(prefix="jepaflow-ranks-") as folder:
            path = f"{folder}/store"
            for child in self.children.values():
                with contextlib.suppress(ConnectionError):  # `receive` reports it
                    child.channel.send(request | {"store": path})
            yield distributed.FileStore(path, self.ranks)

    def receive(self, rank: int) -> Message:
        """Its next message, or an empty one."""
        child = self.children[rank]
        try:
            return child.channel.recv() if child.channel.poll() else {}
        except (EOFError, ConnectionError):
            code = child.process.wait()
            return {"died": f"its process died ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})"}

    def abort(self) -> None:
        for child in self.children.values():
            child.close()


class LocalLink:
    """The process ends with its parent, even from inside a collective."""

    def __init__(self, parent: Channel, rank: int, ranks: int) -> None:
        self._parent, self.rank, self.local, self.ranks = parent, rank, rank, ranks
        self._requests: queue.SimpleQueue[Message] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        try:
            while True:
                self._requests.put(self._parent.recv())
        finally:
            os._exit(0)

    def receive(self) -> Message:
        return self._requests.get()

    def store(self, request: Message) -> distributed.Store:
        return distributed.FileStore(request["store"], self.ranks)

    def send(self, message: Message) -> None:
        with contextlib.suppress(ConnectionError):
            self._parent.send(message)


@functools.cache
def _torchrun_store(torchrun: Torchrun) -> distributed.Store:
    store = distributed.TCPStore(torchrun.host, torchrun.port, wait_for_workers=False)
    return distributed.PrefixStore(f"jepaflow/{torchrun.restarts}", store)


class TorchrunGroup:
    """Ranks that torchrun started, and watches. Requests are numbered in its store, so any process can be rank 0."""

    def __init__(self, torchrun: Torchrun, ranks: int) -> None:
        if ranks != torchrun.ranks:
            raise ValueError(f"this run has {ranks} ranks, and torchrun started {torchrun.ranks}")
        self.ranks, self._store = ranks, _torchrun_store(torchrun)
        self._number, self._received = 0, dict.fromkeys(range(1, ranks), 0)

    @contextlib.contextmanager
    def rendezvous(self, request: Message) -> Iterator[distributed.Store]:
        self.send(request)
        yield distributed.PrefixStore(f"group/{self._number}", self._store)

    def receive(self, rank: int) -> Message:
        key = f"reply/{self._number}/{rank}/{self._received[rank]}"
        if not self._store.check([key]):
            return {}
        self._received[rank] += 1
        return json.loads(self._store.get(key))

    def abort(self) -> None:
        """The ranks leave a broken group by themselves."""

    def send(self, request: Message) -> None:
        self._number = self._store.add("requests", 1)
        self._store.set(f"request/{self._number}", json.dumps(request))


class TorchrunLink:
    def __init__(self, torchrun: Torchrun) -> None:
        self.rank, self.local, self.ranks = torchrun.rank, torchrun.local, torchrun.ranks
        self._store = _torchrun_store(torchrun)
        self._number = self._sent = 0

    def receive(self) -> Message:
        """The next request. An empty one means that rank 0 has ended."""
        self._number, self._sent = self._number + 1, 0
        self._store.wait([f"request/{self._number}"], FOR_EVER)
        return json.loads(self._store.get(f"request/{self._number}"))

    def store(self, request: Message) -> distributed.Store:
        return distributed.PrefixStore(f"group/{self._number}", self._store)

    def send(self, message: Message) -> None:
        self._store.set(f"reply/{self._number}/{self.rank}/{self._sent}", json.dumps(message))
        self._sent += 1


ProcessGroup = LocalGroup | TorchrunGroup
Link = LocalLink | TorchrunLink

_local: list[LocalGroup] = []


def process_group(ranks: int) -> ProcessGroup:
    if torchrun := Torchrun.joined():
        return TorchrunGroup(torchrun, ranks)
    if not (_local and _local[0].ranks == ranks and all(map(Child.is_alive, _local[0].children.values()))):
        stop_local_ranks()
        _local.append(LocalGroup(ranks))
    return _local[0]


@atexit.register
def stop_local_ranks() -> None:
    while _local:
        _local.pop().abort()
