"""The processes of the ranks above 0, and how rank 0 talks to them: started by it, or by torchrun."""

import atexit
import contextlib
import functools
import itertools
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, Protocol

from torch import distributed

from jepaflow.configs.support.torchrun import Torchrun

Message = dict[str, Any]

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# Under torchrun, a rank waits for its first order while rank 0 prepares the data, however long that takes.
FOR_EVER = timedelta(days=365)


class ProcessGroup(Protocol):
    """Rank 0's end."""

    ranks: int

    def summoned(self, order: Message) -> AbstractContextManager[distributed.Store]:
        """Send every rank the order, and hold open the store in which they find each other."""

    def hear(self, rank: int) -> Message:
        """Its next message, or an empty one."""

    def disband(self) -> None:
        """After a round that did not end well."""


class Link(Protocol):
    """Another rank's end."""

    rank: int
    local: int
    ranks: int

    def orders(self) -> Iterator[Message]: ...

    def store(self, order: Message) -> distributed.Store: ...

    def say(self, message: Message) -> None: ...


_crews: list["Children"] = []


def current_crew(ranks: int) -> ProcessGroup:
    if torchrun := Torchrun.joined():
        return TorchrunCrew(torchrun, ranks)
    if not (_crews and _crews[0].ranks == ranks and _crews[0].is_whole()):
        dismiss_children()
        _crews.append(Children(ranks))
    return _crews[0]


@atexit.register
def dismiss_children() -> None:
    while _crews:
        _crews.pop().disband()


class Children:
    """A Crew on this machine. Orders go through private sockets, and tensors over loopback."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self._children: dict[int, tuple[subprocess.Popen[bytes], Connection]] = {}
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, LOOPBACK)
        for rank in range(1, ranks):
            ours, theirs = socket.socketpair()
            with theirs:
                line = [
                    sys.executable,
                    "-P",
                    "-m",
                    "jepaflow.tasks.training.distributed.follower",
                    rank,
                    ranks,
                    theirs.fileno(),
                ]
                child = subprocess.Popen([*map(str, line)], stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
            self._children[rank] = child, Connection(ours.detach())

    def is_whole(self) -> bool:
        return all(child.poll() is None for child, _ in self._children.values())

    @contextlib.contextmanager
    def summoned(self, order: Message) -> Iterator[distributed.Store]:
        with tempfile.TemporaryDirectory(prefix="jepaflow-ranks-") as folder:
            path = f"{folder}/store"
            for _, connection in self._children.values():
                with contextlib.suppress(ConnectionError):  # `hear` reports it
                    connection.send_bytes(json.dumps(order | {"store": path}).encode())
            yield distributed.FileStore(path, self.ranks)

    def hear(self, rank: int) -> Message:
        child, connection = self._children[rank]
        try:
            return json.loads(connection.recv_bytes()) if connection.poll() else {}
        except (EOFError, ConnectionError):
            code = child.wait()
            return {"died": f"its process died ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})"}

    def disband(self) -> None:
        for child, connection in self._children.values():
            child.kill()
            child.wait()
            connection.close()


class ParentLink:
    """The Link of one of the Children. The process ends with its parent, even from inside a collective."""

    def __init__(self, rank: int, ranks: int, descriptor: int) -> None:
        self.rank, self.local, self.ranks = rank, rank, ranks
        self._connection = Connection(descriptor)
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        try:
            while True:
                self._orders.put(json.loads(self._connection.recv_bytes()))
        finally:
            os._exit(0)

    def orders(self) -> Iterator[Message]:
        while True:
            yield self._orders.get()

    def store(self, order: Message) -> distributed.Store:
        return distributed.FileStore(order["store"], self.ranks)

    def say(self, message: Message) -> None:
        with contextlib.suppress(ConnectionError):
            self._connection.send_bytes(json.dumps(message).encode())


@functools.cache
def _torchrun_store(torchrun: Torchrun) -> distributed.Store:
    store = distributed.TCPStore(torchrun.host, torchrun.port, wait_for_workers=False)
    return distributed.PrefixStore(f"jepaflow/{torchrun.restarts}", store)


class TorchrunCrew:
    """A Crew that torchrun started, and watches. Orders are numbered in its store, so any process can be rank 0."""

    def __init__(self, torchrun: Torchrun, ranks: int) -> None:
        if ranks != torchrun.ranks:
            raise ValueError(f"this run has {ranks} ranks, and torchrun started {torchrun.ranks}")
        self.ranks, self._store = ranks, _torchrun_store(torchrun)
        self._number, self._heard = 0, dict.fromkeys(range(1, ranks), 0)

    @contextlib.contextmanager
    def summoned(self, order: Message) -> Iterator[distributed.Store]:
        self._post(order)
        yield distributed.PrefixStore(f"group/{self._number}", self._store)

    def hear(self, rank: int) -> Message:
        key = f"said/{self._number}/{rank}/{self._heard[rank]}"
        if not self._store.check([key]):
            return {}
        self._heard[rank] += 1
        return json.loads(self._store.get(key))

    def disband(self) -> None:
        """They leave a broken group by themselves."""

    def dismiss(self) -> None:
        self._post({})

    def _post(self, order: Message) -> None:
        self._number = self._store.add("orders", 1)
        self._store.set(f"order/{self._number}", json.dumps(order))


class TorchrunLink:
    def __init__(self, torchrun: Torchrun) -> None:
        self.rank, self.local, self.ranks = torchrun.rank, torchrun.local, torchrun.ranks
        self._store = _torchrun_store(torchrun)
        self._number = self._said = 0

    def orders(self) -> Iterator[Message]:
        for number in itertools.count(1):
            self._store.wait([f"order/{number}"], FOR_EVER)
            if not (order := json.loads(self._store.get(f"order/{number}"))):
                return
            self._number, self._said = number, 0
            yield order

    def store(self, order: Message) -> distributed.Store:
        return distributed.PrefixStore(f"group/{self._number}", self._store)

    def say(self, message: Message) -> None:
        self._store.set(f"said/{self._number}/{self.rank}/{self._said}", json.dumps(message))
        self._said += 1
