"""What is refused before a request's body is read: a stranger, and a body past the limit."""

import hmac

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jepaflow.configs.support.loopback import why_foreign

# A few hundred photographs, or a day of one recording.
MAX_REQUEST_BYTES = 100 << 20
TOO_LARGE = f"The request is over {MAX_REQUEST_BYTES >> 20} MiB. Send fewer files at a time, or use jepaflow predict."


class Guard:
    """With a `token`, a POST must bear it. Without, a request must be for loopback, and from no other site's page."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def limited() -> Message:  # a chunked body states no length
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_REQUEST_BYTES:
                raise HTTPException(413, TOO_LARGE)
            return message

        await (self._refusal(scope["method"], Headers(scope=scope)) or self._app)(scope, limited, send)

    def _refusal(self, method: str, headers: Headers) -> JSONResponse | None:
        if self._token is None:
            if why := why_foreign(headers):
                return _error(403, f"{why} For other callers, start it with a token.")
        elif method != "GET":
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode(), self._token.encode()):
                advice = "The token is missing or wrong. Send the header Authorization: Bearer TOKEN."
                return _error(401, advice, {"WWW-Authenticate": "Bearer"})
        return _error(413, TOO_LARGE) if int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES else None


def _error(status: int, detail: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"detail": detail}, status, headers)
