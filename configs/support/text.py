"""Text: the encoding of bytes, and counts and lists as notes and errors spell them."""

import math
import re
from collections.abc import Iterable

from charset_normalizer import from_bytes

WIDE_ENCODINGS = ("utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be")
ENCODINGS = ("utf_8", "cp1252", "utf_16", *WIDE_ENCODINGS)


def guess_encoding(content: bytes) -> str:
    """One of ENCODINGS; UTF-8 if none fits."""
    # Left to choose, the detector misread 135 of 212 short Windows-1252 tables, and 4 of the same in UTF-8.
    candidates = ["utf_8", "utf_16", *(WIDE_ENCODINGS if b"\0" in content else ["cp1252"])]
    matches = from_bytes(content, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False)
    best = max(matches, key=lambda match: match.encoding == "utf_8" and b"\0" not in content, default=None)
    return best.encoding if best else "utf_8"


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


def markdown_text(text: str) -> str:
    """One line in which nothing is a link, a tag, a cell's end or a style, in MLflow's Markdown or Prefect's."""
    marks = r"[\\`*\[\]<>|&~#@]|(?<![^\W_])_|_(?![^\W_])|:(?=/)|^[-+=]"
    return re.sub(marks, lambda found: f"&#{ord(found[0])};", printable(" ".join(text.split())))
