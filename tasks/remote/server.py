"""A remote site's server: it looks in the bucket for requests, and answers them there. It listens on no port."""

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

from jepaflow.configs.site import SiteSettings
from jepaflow.configs.support.credentials import without_credentials
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import locked
from jepaflow.configs.support.retries import Outage
from jepaflow.configs.support.text import printable
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.remote.keys import public_text
from jepaflow.tasks.remote.ledger import Ledger
from jepaflow.tasks.remote.protocol import (
    TOKEN_PATTERN,
    BadSignature,
    Failure,
    Reason,
    Request,
    Response,
    Train,
    signed,
    verified,
)
from jepaflow.tasks.remote.settings import Refusal
from jepaflow.tasks.remote.site_jobs import SiteWork, without_detail
from jepaflow.tasks.remote.transport import SiteFolder, pause_after
from jepaflow.tasks.run.executor import Executor, SiteFailure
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
    """A request that is in the bucket. `answer` is None once there is nothing more to say of it."""

    response: Future[Response] | None
    beat_seconds: float = math.inf
    beats: int = 0
    last_beat: float = -math.inf  # the first goes out at once: the request may have waited for a look


class Server:
    def __init__(self, site: SiteSettings, key: Ed25519PrivateKey, workers: Executor) -> None:
        self._site, self._key, self._home = site, key, Workspace.current().place("sites") / site.name
        self._site_folder, self._work = (
            SiteFolder(site.store, site.name, patience=0),
            SiteWork(site, key, self._home, workers, log),
        )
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
                    self._site_folder.write(MARKER, b"")
                changed = self._look()
            except OSError as error:
                if reached is None and not isinstance(error, Outage):
                    raise InputError(f"store: {str(error).rstrip('.')}. `jepaflow site check` tries it.") from None
                if reached is not False:
                    log(f"{error}. Trying again until it answers.")
                reached, changed = False, False
            else:
                if not reached:
                    log(f"{self._site.name} is waiting for requests at {self._site_folder.url}.")
                    changed = reached = True
            last_change = time.monotonic() if changed else last_change
            longest = min([LONGEST_PAUSE, *(each.beat_seconds for each in self._open.values())])
            self._news.wait(pause_after(time.monotonic() - last_change, longest))

    def _look(self) -> bool:
        """Whether a request came, went or was answered."""
        changed = any([self._report(request, state) for request, state in self._open.items()])  # noqa: C419 (each one)
        paths = self._site_folder.paths()
        requests = {found[1] for path in paths if (found := re.fullmatch(f"orders/({TOKEN_PATTERN})", path))}
        changed |= requests != self._open.keys()
        for withdrawn in self._open.keys() - requests:
            if response := self._open.pop(withdrawn).response:
                response.cancel()
        for request in sorted(requests - self._open.keys()):
            if (content := self._site_folder.read(f"orders/{request}")) is not None:
                self._open[request] = self._take(request, content)
        responses = (re.match(f"answers/({TOKEN_PATTERN})", path) for path in paths)
        self._site_folder.remove([found.string for found in responses if found and found[1] not in requests])
        return changed

    def _report(self, request: str, state: _Open) -> bool:
        if state.response and state.response.done():
            self._site_folder.write(f"answers/{request}", signed(state.response.result(), self._key))
            state.response = None
            return True
        if state.response and time.monotonic() - state.last_beat >= state.beat_seconds:
            state.beats, state.last_beat = state.beats + 1, time.monotonic()
            self._site_folder.write(f"answers/{request}", signed(Response(order=request, beat=state.beats), self._key))
        return False

    def _take(self, name: str, content: bytes) -> _Open:
        try:
            request = verified(content, Request, self._site.coordinator)
            if (request.id, request.to) != (name, public_text(self._key)):
                raise Refusal("the request is addressed to another key, or was copied from another place")
        except BadSignature:
            return self._refuse(name, "the request is not signed with the `coordinator` key in the site's config")
        except ValidationError as error:
            return self._refuse(
                name, f"the request cannot be read ({first_problem(error)}). Is jepaflow the same here?"
            )
        except Refusal as refusal:
            return self._refuse(name, str(refusal))
        if self._ledger.has_answered(request):  # in silence: a refusal could overwrite the response that was given
            log(f"Ignored request {name}, which was answered before.")
            return _Open(None)
        response = self._worker.submit(self._respond, request)
        response.add_done_callback(lambda _: self._news.set())
        return _Open(response, request.patience / BEATS_IN_A_PATIENCE)

    def _refuse(self, name: str, why: str) -> _Open:
        log(f"Refused request {name}: {why}.")
        response: Future[Response] = Future()
        response.set_result(_failed(name, "refused", why))
        self._news.set()
        return _Open(response)

    def _respond(self, request: Request) -> Response:
        work, began = request.work, time.monotonic()
        what = f"round {work.round} of run {work.run[:8]}" if isinstance(work, Train) else work.job
        try:
            # Asked again: a request that was withdrawn and put back may wait here behind itself.
            if self._ledger.has_answered(request) or self._ledger.is_overtaken(request):
                raise Refusal("it has had a later request of this run")
            response = self._work.do(request)
            log(f"Answered {what} in {time.monotonic() - began:.1f} s.")
        except Refusal as refusal:
            log(f"Refused {what}: {refusal}.")
            response = _failed(request.id, "refused", str(refusal))
        except Exception as error:
            if self._stopped:  # the request is not at fault, and is taken up again at the next start
                raise
            known = isinstance(error, SiteFailure | OSError | InputError)
            log(f"Failed at {what}: {error if known else traceback.format_exc()}")
            response = _failed(request.id, *_told(error))
        self._ledger.record(request, response)
        self.answered += 1
        return response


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


def _failed(request: str, reason: Reason, evidence: str) -> Response:
    return Response(order=request, failure=Failure(reason=reason, evidence=evidence[:500]))
