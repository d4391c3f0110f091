"""The model that a URI names now: after a `promote`, a `rollback` or a run that wins, the alias's new version."""

import logging
import threading
import time
from dataclasses import dataclass

from jepaflow.configs.support.credentials import without_credentials
from jepaflow.configs.support.errors import InputError, IntegrityError
from jepaflow.model import Model
from jepaflow.models.encoders.hub import HUGGING_FACE
from jepaflow.tasks.data.modality import Modality, modality_of
from jepaflow.tasks.registry.card import published_has_no_head
from jepaflow.tasks.registry.versions import REGISTERED, load_model, pinned

logger = logging.getLogger(__name__)

# Enough to load a new version. A registry that takes longer is down, and requests go on without it.
MAX_WAIT_SECONDS = 20


@dataclass(frozen=True)
class Version:
    """`uri` names it by number, if it is registered."""

    uri: str
    model: Model
    target: str | None
    modality: Modality

    @classmethod
    def load(cls, uri: str, target: str | None, device: str) -> "Version":
        if uri.startswith(HUGGING_FACE):  # before it is downloaded
            raise published_has_no_head(uri)
        stored = load_model(uri)
        stored.predictor(target)  # refuses a model that only embeds
        stored.embedder(None)  # loads a frozen backbone now, and not in the first request
        return cls(
            uri, Model(stored, device=device), target, modality_of(stored.card.spec.kind, stored.card.config.data)
        )


class Follower:
    """Where the alias cannot be read or its version cannot be served, the last good one stays, and is `stale`."""

    def __init__(self, uri: str, target: str | None, device: str = "auto") -> None:
        self._uri, self._device, self._registered = uri, device, bool(REGISTERED.fullmatch(uri))
        self._version = Version.load(pinned(uri) if self._registered else uri, target, device)
        self._lock, self._check = threading.Lock(), threading.Thread()
        self._deadline = 0.0
        self._refused = ""
        self._problem = ""

    @property
    def stale(self) -> bool:
        return bool(self._problem) or (self._check.is_alive() and time.monotonic() > self._deadline)

    def current(self) -> Version:
        if self._registered:
            with self._lock:
                if not self._check.is_alive():
                    self._check = threading.Thread(target=self._follow, daemon=True)
                    self._deadline = time.monotonic() + MAX_WAIT_SECONDS
                    self._check.start()
            self._check.join(max(0.0, self._deadline - time.monotonic()))
        return self._version

    def _follow(self) -> None:
        try:
            if (uri := pinned(self._uri)) != self._refused:
                self._switch_to(uri)
                self._problem = ""
        except Exception as error:  # whatever the registry does, the loaded version still works
            if (problem := without_credentials(str(error))) != self._problem:
                logger.warning("Still serving %s: %s", self._version.uri, problem)
            self._problem = problem

    def _switch_to(self, uri: str) -> None:
        self._refused = ""
        if uri != self._version.uri:
            try:
                self._version = Version.load(uri, self._version.target, self._device)
            except (InputError, IntegrityError):
                self._refused = uri  # or every request would download it again
                raise
            logger.warning("%s has moved: now serving %s.", self._uri, uri)
