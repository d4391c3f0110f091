"""The coordinator's end: a job becomes a signed order in the bucket, and the site's signed answer becomes its reply."""

import contextlib
import re
import sys
import threading
import time
import uuid

from pydantic import ValidationError

from jepaflow.configs.errors import InputError
from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.site import SITE_NAME
from jepaflow.tasks.data.wording import counted, printable
from jepaflow.tasks.federation.placement import Reply, SiteFailure
from jepaflow.tasks.remote.bucket import Mailbox, pause_after, shelf_store
from jepaflow.tasks.remote.errands import errand_for
from jepaflow.tasks.remote.keys import coordinator_key_path, read_key
from jepaflow.tasks.remote.letters import Answer, BadSignature, Order, opened, sealed
from jepaflow.tasks.remote.settings import Refusal, check_settings, settings_of
from jepaflow.tasks.remote.shelf import Shelf
from jepaflow.tasks.sharding.manifest import first_problem
from jepaflow.tasks.sharding.store import ShardError, check_store

LONGEST_PAUSE = 5.0
# A look that takes longer than this met an outage of the store, which is not the site's silence.
SLOWEST_LOOK = 1.0


class RemoteSites:
    """A Placement."""

    def __init__(self, config: Config) -> None:
        self._url, self._keys = _checked(config)
        self._key = read_key(coordinator_key_path(), "`jepaflow site key` makes it, and prints what the sites need.")
        check_store(self._url, "runner.store")
        self._patience, self._shelf_name = config.runner.patience, uuid.uuid4().hex
        self._shelf = Shelf(shelf_store(self._url, self._shelf_name))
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
            for order, site in self._waiting.copy().items():
                Mailbox(self._url, site, patience=0).remove([f"orders/{order}"])
            shelf_store(self._url, self._shelf_name, patience=0).clear()

    def call(self, job: str, request: Value, reply: type[Reply], deadline: float | None, site: str = "") -> Reply:
        errand, mailbox = errand_for(job, request), Mailbox(self._url, site)
        with self._shelf.holding(errand.tensors):
            order = Order(
                id=uuid.uuid4().hex,
                to=self._keys[site],
                issued=time.time(),
                shelf=self._shelf_name,
                patience=self._patience,
                deadline=deadline,
                work=errand.work,
            )
            self._waiting[order.id] = site
            try:
                self._pause(0)
                mailbox.write(f"orders/{order.id}", sealed(order, self._key))
                answer = self._await(mailbox, order)
                if answer.failure:
                    raise SiteFailure(answer.failure.reason, printable(answer.failure.evidence))
                return reply.model_validate(errand.receive(answer, mailbox.outputs(order.id)))
            except ShardError as error:
                raise SiteFailure("corrupt_shard", f"what it sent cannot be taken ({error})") from None
            finally:
                if not self._closed.is_set():
                    with contextlib.suppress(OSError):
                        Mailbox(self._url, site, patience=0).remove([f"orders/{order.id}"])
                del self._waiting[order.id]

    def _await(self, mailbox: Mailbox, order: Order) -> Answer:
        waited, heard, beat = 0.0, 0.0, 0
        while True:
            began = time.monotonic()
            self._pause(pause := pause_after(waited, min(LONGEST_PAUSE, order.patience / 4)))
            answer = _answer_to(order, mailbox.read(f"answers/{order.id}"))
            waited += min(time.monotonic() - began, pause + SLOWEST_LOOK)
            if answer and answer.final:
                return answer
            if answer and answer.beat > beat:
                heard, beat = waited, answer.beat
            if order.deadline and waited > order.deadline:
                raise SiteFailure("hang", f"it passed the deadline of {order.deadline:g} s")
            if waited - heard > order.patience:
                first = order.work.job == "prepare" and not beat
                advice = ". Start `jepaflow site serve` there, under this name and on this store" * first
                raise SiteFailure("hang", f"it gave no sign of life for {order.patience:g} s{advice}")

    def _pause(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise RuntimeError("the run is shutting down")


def _answer_to(order: Order, content: bytes | None) -> Answer | None:
    if content is None:
        return None
    try:
        answer = opened(content, Answer, order.to)
    except BadSignature:
        raise SiteFailure("bad_signature", "its answer is not signed with its key in federation.sites") from None
    except ValidationError as error:
        raise SiteFailure("malformed", printable(f"its answer cannot be read ({first_problem(error)})")) from None
    if answer.order != order.id:
        raise SiteFailure("replayed", "its answer is to another order, of an earlier round or another run")
    return answer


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
        raise InputError("inject: a remote site takes no order to misbehave. Rehearse with `runner: local`.")
    if config.train.ranks > 1:
        raise InputError("train.ranks: each remote site sets this in its own config. Remove it here.")
    try:
        check_settings(settings_of(config))
    except Refusal as refusal:
        raise InputError(f"{refusal}.") from None
    return config.runner.store, {name: key for key, name in owners.items()}
