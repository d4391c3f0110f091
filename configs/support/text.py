"""Counts and lists, as notes and errors spell them."""

import re
from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def listed(items: Iterable[object], most: int = 5) -> str:
    texts = list(items)
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return printable(", ".join(map(str, texts[:most]))) + rest


def printable(text: str) -> str:
    """Control characters in a user's names are spelled out, so that they cannot steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
