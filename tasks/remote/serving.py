"""A site at its post: it looks in the bucket for orders, and answers them there. It listens on no port."""

import contextlib
import math
import re
import sys
import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import ValidationError

from jepaflow.configs.credentials import without_credentials
from jepaflow.configs.errors import InputError
from jepaflow.configs.files import locked
from jepaflow.configs.outages import Outage
from jepaflow.configs.site import SiteSettings
from jepaflow.configs.workspace import Workspace
from jepaflow.tasks.data.wording import printable
from jepaflow.tasks.federation.placement import Placement, SiteFailure
from jepaflow.tasks.remote.bucket import Mailbox, pause_after
from jepaflow.tasks.remote.keys import public_text
from jepaflow.tasks.remote.ledger import Ledger
from jepaflow.tasks.remote.letters import (
    TOKEN_PATTERN,
    Answer,
    BadSignature,
    Failure,
    Order,
    Reason,
    Train,
    opened,
    sealed,
)
from jepaflow.tasks.remote.settings import Refusal
from jepaflow.tasks.remote.site_work import SiteWork, without_detail
from jepaflow.tasks.sharding.manifest import first_problem

LONGEST_PAUSE = 5.0
BEATS_IN_A_PATIENCE = 4
# It keeps the site's folder from being empty, which S3 can answer by "denied" where a policy is narrow.
MARKER = "answers/serving"


def log(text: str) -> None:
    lines = map(printable, without_credentials(text).splitlines())
    print(time.strftime("%Y-%m-%d %H:%M:%S"), "\n".join(lines), file=sys.stderr, flush=True)


@dataclass
class _Open:
    """An order that is in the bucket. `answer` is None once there is nothing more to say of it."""

    answer: Future[Answer] | None
    beat_seconds: float = math.inf
    beats: int = 0
    last_beat: float = -math.inf  # the first goes out at once: the order may have waited for a look


class Server:
    def __init__(self, site: SiteSettings, key: Ed25519PrivateKey, workers: Placement) -> None:
        self._site, self._key, self._home = site, key, Workspace.current().path / "sites" / site.name
        self._mailbox, self._work = Mailbox(site.store, site.name, patience=0), SiteWork(site, self._home, workers, log)
        self._open: dict[str, _Open] = {}
        self._worker, self._news, self._stopped = ThreadPoolExecutor(1), threading.Event(), False
        self.answered = 0

    def stop(self) -> None:
        self._stopped = True
        self._news.set()

    def serve(self) -> None:
        """Until it is stopped or interrupted. No outage ends it."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(locked(self._home / "lock", wait=False))
            except BlockingIOError:
                raise InputError(f"{self._site.name} is being served already, from {self._home}.") from None
            stack.callback(self._worker.shutdown, wait=False, cancel_futures=True)
            stack.callback(self.stop)
            self._ledger = Ledger(self._home / "orders.jsonl")
            self._look_until_stopped()

    def _look_until_stopped(self) -> None:
        reached, last_change = None, time.monotonic()
        while not self._stopped:
            self._news.clear()
            try:
                if not reached:
                    self._mailbox.write(MARKER, b"")
                changed = self._look()
            except OSError as error:
                if reached is None and not isinstance(error, Outage):
                    raise InputError(f"store: {str(error).rstrip('.')}. `jepaflow site check` tries it.") from None
                if reached is not False:
                    log(f"{error}. Trying again until it answers.")
                reached, changed = False, False
            else:
                if not reached:
                    log(f"{self._site.name} is waiting for orders at {self._mailbox.url}.")
                    changed = reached = True
            last_change = time.monotonic() if changed else last_change
            longest = min([LONGEST_PAUSE, *(each.beat_seconds for each in self._open.values())])
            self._news.wait(pause_after(time.monotonic() - last_change, longest))

    def _look(self) -> bool:
        """Whether an order came, went or was answered."""
        changed = any([self._report(order, state) for order, state in self._open.items()])  # noqa: C419 (each one)
        paths = self._mailbox.paths()
        orders = {found[1] for path in paths if (found := re.fullmatch(f"orders/({TOKEN_PATTERN})", path))}
        changed |= orders != self._open.keys()
        for withdrawn in self._open.keys() - orders:
            if answer := self._open.pop(withdrawn).answer:
                answer.cancel()
        for order in sorted(orders - self._open.keys()):
            if (content := self._mailbox.read(f"orders/{order}")) is not None:
                self._open[order] = self._take(order, content)
        answers = (re.match(f"answers/({TOKEN_PATTERN})", path) for path in paths)
        self._mailbox.remove([found.string for found in answers if found and found[1] not in orders])
        return changed

    def _report(self, order: str, state: _Open) -> bool:
        if state.answer and state.answer.done():
            self._mailbox.write(f"answers/{order}", sealed(state.answer.result(), self._key))
            state.answer = None
            return True
        if state.answer and time.monotonic() - state.last_beat >= state.beat_seconds:
            state.beats, state.last_beat = state.beats + 1, time.monotonic()
            self._mailbox.write(f"answers/{order}", sealed(Answer(order=order, beat=state.beats), self._key))
        return False

    def _take(self, name: str, content: bytes) -> _Open:
        try:
            order = opened(content, Order, self._site.coordinator)
            if (order.id, order.to) != (name, public_text(self._key)):
                raise Refusal("the order is addressed to another key, or was copied from another place")
        except BadSignature:
            return self._refuse(name, "the order is not signed with the `coordinator` key in the site's config")
        except ValidationError as error:
            return self._refuse(name, f"the order cannot be read ({first_problem(error)}). Is jepaflow the same here?")
        except Refusal as refusal:
            return self._refuse(name, str(refusal))
        if self._ledger.has_answered(order):  # in silence: a refusal could overwrite the answer that was given
            log(f"Ignored order {name}, which was answered before.")
            return _Open(None)
        answer = self._worker.submit(self._answer, order)
        answer.add_done_callback(lambda _: self._news.set())
        return _Open(answer, order.patience / BEATS_IN_A_PATIENCE)

    def _refuse(self, name: str, why: str) -> _Open:
        log(f"Refused order {name}: {why}.")
        answer: Future[Answer] = Future()
        answer.set_result(_failed(name, "refused", why))
        self._news.set()
        return _Open(answer)

    def _answer(self, order: Order) -> Answer:
        work, began = order.work, time.monotonic()
        what = f"round {work.round} of run {work.run[:8]}" if isinstance(work, Train) else work.job
        try:
            # Asked again: an order that was withdrawn and put back may wait here behind itself.
            if self._ledger.has_answered(order) or self._ledger.is_overtaken(order):
                raise Refusal("it has had a later order of this run")
            answer = self._work.do(order)
            log(f"Answered {what} in {time.monotonic() - began:.1f} s.")
        except Refusal as refusal:
            log(f"Refused {what}: {refusal}.")
            answer = _failed(order.id, "refused", str(refusal))
        except Exception as error:
            if self._stopped:  # the order is not at fault, and is taken up again at the next start
                raise
            known = isinstance(error, SiteFailure | OSError | InputError)
            log(f"Failed at {what}: {error if known else traceback.format_exc()}")
            answer = _failed(order.id, *_told(error))
        self._ledger.record(order, answer)
        self.answered += 1
        return answer


def _told(error: Exception) -> tuple[Reason, str]:
    """What the coordinator learns of an error."""
    if isinstance(error, Outage):
        return "crash", "it lost the store while it fetched or sent tensors"
    if not isinstance(error, SiteFailure):
        return "error", without_detail(f"{type(error).__name__}: ")
    if error.reason == "crash":
        return "crash", "its process died"
    if error.reason == "hang":
        return "hang", "its work stalled, or passed the deadline or its limits.seconds, and was stopped"
    return "error", without_detail(error.evidence)


def _failed(order: str, reason: Reason, evidence: str) -> Answer:
    return Answer(order=order, failure=Failure(reason=reason, evidence=evidence[:500]))
