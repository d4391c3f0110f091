"""The coordinator's end: a job becomes a signed request in the bucket, and the site's signed response its reply."""

import contextlib
import functools
import re
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping

from pydantic import ValidationError

from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.site import SITE_NAME
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import counted, printable
from jepaflow.tasks.remote.calls import remote_call
from jepaflow.tasks.remote.keys import coordinator_key_path, read_key
from jepaflow.tasks.remote.protocol import BadSignature, Masking, Request, Response, signed, verified
from jepaflow.tasks.remote.settings import Refusal, check_settings, settings_of
from jepaflow.tasks.remote.transport import SiteFolder, open_shelf, pause_after, shared_store
from jepaflow.tasks.run.executor import Reply, SiteFailure
from jepaflow.tasks.sharding.manifest import first_problem
from jepaflow.tasks.sharding.store import ShardError, Store, check_store

LONGEST_PAUSE = 5.0
# A look that takes longer than this met an outage of the store, which is not the site's silence.
SLOWEST_LOOK = 1.0


class RemoteExecutor:
    """An Executor."""

    def __init__(self, config: Config) -> None:
        self._url, self._keys = _checked(config)
        self._key = read_key(coordinator_key_path(), "`jepaflow site key` makes it, and prints what the sites need.")
        check_store(self._url, "runner.store")
        self._patience, self._shelf_name = config.runner.patience, uuid.uuid4().hex
        self._shared = SharedTensors(open_shelf(self._url, self._shelf_name))
        self._roster = tuple(sorted(self._keys)) if config.federation.secure else ()
        self._waiting: dict[str, str] = {}
        self._closed = threading.Event()
        print(f"Reaching {counted(len(self._keys), 'remote site')} through {self._url}…", file=sys.stderr)

    def limit(self, workers: int) -> None:
        """Each site has a machine of its own."""

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        with contextlib.suppress(OSError):  # the store may be why the run is ending
            for request, site in self._waiting.copy().items():
                SiteFolder(self._url, site, patience=0).remove([f"orders/{request}"])
            shared_store(self._url, self._shelf_name, patience=0).clear()

    def call(self, job: str, job_request: Value, reply: type[Reply], deadline: float | None, site: str = "") -> Reply:
        call, site_folder = remote_call(job, job_request), SiteFolder(self._url, site)
        with self._shared.holding(call.tensors):
            request = Request(
                id=uuid.uuid4().hex,
                to=self._keys[site],
                issued=time.time(),
                shelf=self._shelf_name,
                patience=self._patience,
                deadline=deadline,
                work=call.work,
                secure=Masking(roster=self._roster, nonce=getattr(job_request, "nonce", None))
                if self._roster
                else None,
            )
            self._waiting[request.id] = site
            try:
                self._pause(0)
                site_folder.write(f"orders/{request.id}", signed(request, self._key))
                response = self._await(site_folder, request)
                if response.failure:
                    raise SiteFailure(response.failure.reason, printable(response.failure.evidence))
                return reply.model_validate(call.receive(response, functools.partial(site_folder.fetch, request.id)))
            except ShardError as error:
                raise SiteFailure("corrupt_shard", f"what it sent cannot be taken ({error})") from None
            finally:
                if not self._closed.is_set():
                    with contextlib.suppress(OSError):
                        SiteFolder(self._url, site, patience=0).remove([f"orders/{request.id}"])
                del self._waiting[request.id]

    def _await(self, site_folder: SiteFolder, request: Request) -> Response:
        waited, heard, beat = 0.0, 0.0, 0
        while True:
            began = time.monotonic()
            self._pause(pause := pause_after(waited, min(LONGEST_PAUSE, request.patience / 4)))
            response = _response_to(request, site_folder.read(f"answers/{request.id}"))
            waited += min(time.monotonic() - began, pause + SLOWEST_LOOK)
            if response and response.final:
                return response
            if response and response.beat > beat:
                heard, beat = waited, response.beat
            if request.deadline and waited > request.deadline:
                raise SiteFailure("hang", f"it passed the deadline of {request.deadline:g} s")
            if waited - heard > request.patience:
                first = request.work.job == "prepare" and not beat
                advice = ". Start `jepaflow site serve` there, under this name and on this store" * first
                raise SiteFailure("hang", f"it sent no heartbeat for {request.patience:g} s{advice}")

    def _pause(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise RuntimeError("the run is shutting down")


def _response_to(request: Request, content: bytes | None) -> Response | None:
    if content is None:
        return None
    try:
        response = verified(content, Response, request.to)
    except BadSignature:
        raise SiteFailure("bad_signature", "its response is not signed with its key in federation.sites") from None
    except ValidationError as error:
        raise SiteFailure("malformed", printable(f"its response cannot be read ({first_problem(error)})")) from None
    if response.order != request.id:
        raise SiteFailure("replayed", "its response is to another request, of an earlier round or another run")
    return response


def _checked(config: Config) -> tuple[str, dict[str, str]]:
    """The bucket, and each site's key."""
    if not config.runner.store:
        raise InputError("runner.store: is not set. Give the bucket that the sites share, such as s3://bucket/study.")
    if not config.federation.named:
        raise InputError("federation.sites: remote sites are named, each with its key: {north: {key: ed25519-…}}.")
    owners: dict[str, str] = {}
    for name, site in config.federation.named.items():
        if not re.fullmatch(SITE_NAME, name):
            raise InputError(f"federation.sites: {name!r} cannot name a remote site. Use letters, digits, - and _.")
        if not site.key:
            raise InputError(f"federation.sites.{name}.key: is missing. Set the one that `jepaflow site init` printed.")
        if owners.setdefault(site.key, name) != name:
            raise InputError(f"federation.sites: {owners[site.key]} and {name} have the same key. Give each its own.")
    if config.inject:
        raise InputError("inject: a remote site takes no request to misbehave. Inject faults with `runner: local`.")
    if config.train.ranks > 1:
        raise InputError("train.ranks: each remote site sets this in its own config. Remove it here.")
    try:
        check_settings(settings_of(config))
    except Refusal as refusal:
        raise InputError(f"{refusal}.") from None
    return config.runner.store, {name: key for key, name in owners.items()}


class SharedTensors:
    """Each ref is uploaded once for all sites, and stays until it is out of use and another takes its place."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._users: Counter[str] = Counter()

    @contextlib.contextmanager
    def holding(self, tensors: Mapping[str, str]) -> Iterator[None]:
        """`tensors` gives, for each ref, the URL of a store that has it."""
        with self._lock:
            for ref in tensors.keys() - self._users.keys():
                for idle in [old for old, users in self._users.items() if not users and old not in tensors]:
                    del self._users[idle]
                    self._store.remove(idle)
                Store(tensors[ref]).copy(ref, self._store)
                self._users[ref] = 0
            self._users.update(tensors.keys())
        try:
            yield
        finally:
            with self._lock:
                self._users.subtract(tensors.keys())
