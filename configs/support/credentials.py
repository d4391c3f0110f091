"""Keeping credentials out of whatever is shown, logged or stored."""

import os
import re
from urllib.parse import unquote

HIDDEN = "***"
# Up to the last @ before the path: a password may hold an @ of its own.
_URL_PASSWORD = re.compile(r"(://[^\s/:]*:)([^\s/]+)(?=@)")
_QUERY_SECRET = re.compile(r"([?&][\w-]*(?:password|secret|token|signature|credential|key)=)([^\s&'\"]+)", re.I)
_SECRET_NAME = re.compile(r"PASSWORD|SECRET|(TOKEN|_KEY|_KEY_ID|AUTH_STRING)$", re.I)
# A shorter value, such as `true` or `postgres`, is likely to be an ordinary word of the text too.
MIN_SECRET_LENGTH = 10


def key_with_credentials(tree: object, key: str = "") -> str | None:
    """The dotted key of the first URL in a config that holds a password or a token."""
    if isinstance(tree, str):
        return key if "://" in tree and (_URL_PASSWORD.search(tree) or _QUERY_SECRET.search(tree)) else None
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list | tuple) else ()
    found = (key_with_credentials(branch, f"{key}.{name}".lstrip(".")) for name, branch in branches)
    return next(filter(None, found), None)


def without_credentials(text: str) -> str:
    """Hides passwords and tokens in URLs, and the environment's secrets wherever they stand."""
    for pattern in (_URL_PASSWORD, _QUERY_SECRET):
        text = pattern.sub(rf"\1{HIDDEN}", text)
    for secret in _environment_secrets():
        text = text.replace(secret, HIDDEN)
    return text


def _environment_secrets() -> list[str]:
    """The longest first, since one may hold another."""
    found = set()
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name):
            found.add(value)
        for _, password in _URL_PASSWORD.findall(value):
            found |= {password, unquote(password)}
    return sorted((secret for secret in found if len(secret) >= MIN_SECRET_LENGTH), key=len, reverse=True)
