"""Who may use a workspace's MLflow and Prefect: the user who runs them, and others only with its secret."""

import base64
import contextlib
import hmac
import secrets
from pathlib import Path

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from jepaflow.configs.support.loopback import is_own_connection, why_foreign
from jepaflow.configs.support.workspace import Workspace

MAX_REMEMBERED = 1024
NOT_THE_OWNER = (
    "This workspace is another user's. Its owner can share it with `jepaflow up --share`, which prints a secret. "
    "Give that as the password, with any user name."
)


def share(workspace: Workspace) -> str:
    """The secret stays the same until its file is deleted."""
    with contextlib.suppress(FileExistsError):
        workspace.secret.touch(0o600, exist_ok=False)
    if not workspace.secret.read_text():
        workspace.secret.write_text(secrets.token_hex(16))
    return workspace.secret.read_text()


class OwnerOnly:
    """The server must not take the client's address from proxy headers, which anyone can send."""

    def __init__(self, app: ASGIApp, secret: Path) -> None:
        self._app, self._secret = app, secret
        self._connections: dict[int, tuple[object, bool]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        if refusal and scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> PlainTextResponse | None:
        headers = Headers(scope=scope)
        if why := why_foreign(headers):
            return PlainTextResponse(why, 403)
        if self._is_owner(scope) or self._has_secret(headers):
            return None
        return PlainTextResponse(NOT_THE_OWNER, 401, {"WWW-Authenticate": 'Basic realm="jepaflow"'})

    def _is_owner(self, scope: Scope) -> bool:
        """By the address object, of which uvicorn makes one a connection. Its value may pass to another user."""
        client = scope["client"]
        if id(client) not in self._connections:
            if len(self._connections) >= MAX_REMEMBERED:
                self._connections.clear()
            self._connections[id(client)] = client, bool(client) and is_own_connection(client, scope["server"])
        return self._connections[id(client)][1]

    def _has_secret(self, headers: Headers) -> bool:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        try:
            password = base64.b64decode(given).rpartition(b":")[2] if scheme.lower() == "basic" else given.encode()
            return bool(password) and hmac.compare_digest(password, self._secret.read_bytes().strip())
        except (ValueError, FileNotFoundError):
            return False
