"""Telling a webhook how a run ended."""

import html
import http.client
import json
import os
import sys
import time
import urllib.error
import urllib.request

from jepaflow.configs.schedule import NotifyConfig
from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import InputError

TIMEOUT_SECONDS = 10
PAUSES = (0.0, 1.0, 5.0)


class Notice(Value):
    """A run that ended before it had a folder has no `run_id`."""

    format: int = 1
    name: str
    status: str
    reason: str
    run_id: str | None = None
    model_uri: str | None = None
    report: str | None = None
    mlflow_url: str | None = None
    prefect_url: str | None = None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow with an empty GET, and call that a success."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def webhook_url(config: NotifyConfig) -> str | None:
    if not config.webhook or not config.webhook.startswith("$"):
        return config.webhook
    url = os.environ.get(config.webhook[1:], "").strip()
    if not url.startswith(("http://", "https://")):
        raise InputError(f"notify.webhook: {config.webhook} does not hold a URL. Set it, or remove notify.webhook.")
    return url


def notify(config: NotifyConfig, notice: Notice) -> None:
    """A webhook that does not answer changes nothing about the run. Its URL may be a secret, and is never shown."""
    if notice.status not in config.when or not (url := webhook_url(config)):
        return
    # Chat services show `text`, and would read <…> in it as a link or a mention.
    text = html.escape(f"jepaflow: {notice.name} {notice.status}. {notice.reason}", quote=False)
    body = json.dumps({"text": text, **notice.model_dump()}).encode()
    for pause in PAUSES:
        time.sleep(pause)
        try:
            request = urllib.request.Request(url, body, {"Content-Type": "application/json", "User-Agent": "jepaflow"})
            urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS).close()
            return
        except urllib.error.HTTPError as error:
            problem = f"it answered {error.code}"
            if error.code < 500 and error.code != 429:
                break
        except (OSError, ValueError, http.client.HTTPException) as error:
            problem = type(getattr(error, "reason", error)).__name__
    print(f"notify.webhook: could not be told that the run was {notice.status} ({problem}).", file=sys.stderr)
