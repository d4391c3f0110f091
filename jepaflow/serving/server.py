"""`jepaflow.serve`."""

import contextlib
import os
import re
import socket

import uvicorn

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.loopback import is_loopback

TOKEN = "JEPAFLOW_SERVE_TOKEN"
MIN_TOKEN_LENGTH = 16  # nothing limits guesses
SHUTDOWN_SECONDS = 10


def serve(
    model: str | os.PathLike[str],
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    target: str | None = None,
    device: str = "auto",
) -> None:
    """Answer uploaded files with a model's predictions, as `jepaflow serve` does, until Ctrl-C."""
    token = os.environ.get(TOKEN) or None
    fix = f"Set {TOKEN} to a secret of {MIN_TOKEN_LENGTH} or more letters and digits, as from: openssl rand -hex 16"
    if token is None and not is_loopback(host):
        raise InputError(f"--host {host}: other machines could use the model, so it needs a token. {fix}")
    if token and not re.fullmatch(rf"[!-~]{{{MIN_TOKEN_LENGTH},}}", token):
        raise InputError(f"{TOKEN}: is too short, or has characters that a header cannot hold. {fix}")
    with _listen(host, port) as listener:
        from jepaflow.serving.app import make_app  # torch and MLflow, so only once the arguments are good
        from jepaflow.serving.following import Follower

        follower = Follower(os.fspath(model), target, device)
        config = uvicorn.Config(
            make_app(follower, token),
            log_level="warning",
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        with contextlib.suppress(KeyboardInterrupt):
            print(f"Serving {follower.current().uri} at {address}\nCtrl-C stops it.", flush=True)
            uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"port {port} of {host} is in use or not allowed ({error}). Change --port or --host."
        ) from None
