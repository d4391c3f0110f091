"""Text as people save it: the encoding, the separator and the spelling of numbers. Tables and signals share this."""

import codecs
import csv
import functools
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from jepaflow.configs.support.text import guess_encoding
from jepaflow.tasks.data.images.stacks import open_plain_or_gzipped

HEAD_BYTES = 1 << 16
MAX_SCANNED_BYTES = 512 << 20
SEPARATORS = "\t;|,"  # in a tie the comma loses, since it may be a decimal mark
SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!")
MISSING = frozenset({"", "na", "n/a", "nan", "null", "-", "--", "?", "—", "–", "<na>", *SPREADSHEET_ERRORS})
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
TIME_HEADING = re.compile(r"((elapsed|relative) )?(time|timestamp|datetime|t|seconds?|secs?|ms)( (\w+))?")
SECONDS_PER = {
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "μs", "usec", "micros", "microseconds"), 1e-6),
    **dict.fromkeys(("ns", "nanoseconds"), 1e-9),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    "min": 60.0,
    "h": 3600.0,
}


def encoding_of(path: Path) -> str:
    """Guessed from all that is not plain ASCII, which may be far down the file."""
    with open_plain_or_gzipped(path) as file:
        if b"\0" in (block := file.read(HEAD_BYTES)):
            return guess_encoding(block)
        words: dict[bytes, None] = {}
        while (block := block + file.readline(HEAD_BYTES)) and file.tell() < MAX_SCANNED_BYTES:
            words |= dict.fromkeys(() if block.isascii() else re.findall(rb"[\x80-\xff]+", block))
            block = file.read(HEAD_BYTES)
    return guess_encoding(b" ".join(words))


def open_text(path: Path, encoding: str | None = None, errors: str = "replace") -> IO[str]:
    name = codecs.lookup(encoding or encoding_of(path)).name
    return io.TextIOWrapper(open_plain_or_gzipped(path), "utf-8-sig" if name == "utf-8" else name, errors)


def western(line: str) -> str:
    """A line that was read as Latin-1, with each word's encoding guessed: rows that two programs wrote may differ."""
    return re.sub(r"[\x80-\xff]+", lambda word: _western(word[0].encode("latin-1")), line)


@functools.lru_cache(maxsize=4096)
def _western(word: bytes) -> str:
    """Nearly any bytes decode as Windows-1252, but other scripts then show as long runs of accents."""
    if (encoding := guess_encoding(word)) != "utf_8" and len(word.replace(b"\xa0", b"")) > 3:
        raise UnicodeError(f"{word[:20]!r} is not Western European text")
    return word.decode(encoding).removeprefix("\ufeff")


def separator_of(head: str) -> str:
    """The one that Excel's `sep=` line names, else the one that cuts most lines into the same number of cells."""
    if declared := re.match(r'"?sep=(.)"?\n', head):
        return declared[1]

    def agreeing(separator: str) -> int:
        try:
            widths = Counter(len(row) for row in rows_of(io.StringIO(head), separator, strict=False))
        except csv.Error:
            return 0
        return max((count for width, count in widths.items() if width > 1), default=0)

    best, lines = max(SEPARATORS, key=agreeing), sum(bool(line.strip()) for line in head.split("\n"))
    return " " if not agreeing(best) and agreeing(" ") == lines > 1 else best


def rows_of(file: Iterable[str], separator: str, *, strict: bool = True) -> Iterator[list[str]]:
    return csv.reader(file, delimiter=separator, skipinitialspace=True, strict=strict)


def clean(cell: str) -> str:
    """Without the padding, invisible marks and `="007"` wrapping that spreadsheets add."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", re.sub("[\ufeff\u200b\u200e\u200f]", "", cell)).replace("\xa0", " ")
    cell = cell.strip().strip("\x1a")
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def heading_key(heading: str) -> str:
    """Headings are the same whatever their case, spaces and punctuation."""
    return " ".join(re.findall(r"[^\W_]+", heading.casefold())) or heading


def seconds_per_unit(heading: str) -> float:
    return next((SECONDS_PER[word] for word in heading_key(heading).split() if word in SECONDS_PER), 1.0)


def numbers(texts: Sequence[str], decimal: str | None = None) -> np.ndarray:
    """float64, NaN where a text is no number. Raises ValueError where the decimal mark could be either."""
    bare = [
        re.sub(r"(?<=\d)[ '’\u202f](?=\d{3})|^'", "", unicodedata.normalize("NFKC", text).replace("−", "-"))
        for text in texts
    ]
    if decimal is None:
        commas = [text for text in bare if "," in text and any(_number(text, mark) is not None for mark in ".,")]
        by_comma = any(_number(text, ".") is None for text in commas)
        by_point = any(_number(text, ",") is None and _number(text, ".") is not None for text in bare)
        if commas and not by_comma and not by_point:
            raise ValueError(f"{commas[0]!r} could have a decimal comma or a thousands separator")
        decimal = "," if by_comma else "."
    return np.array([_either(text, decimal) for text in bare], np.float64)


def check_points(texts: Sequence[str], separator: str | None) -> None:
    """`1.500` is taken for a fraction, unless every point could group thousands and the file gives cause for doubt."""
    pointed = [text for text in texts if "." in text and NUMBER.fullmatch(text)]
    doubt = separator == ";" or any(text.isdecimal() and int(text[:4]) > 0 for text in texts)
    settled = any(re.fullmatch(r"[-+\d.]+,\d+", text) for text in texts)  # `numbers` goes by the commas
    if separator and pointed and doubt and not settled and all(map(GROUPED[","].fullmatch, pointed)):
        raise ValueError(f"{pointed[0]!r} could have a decimal point or a thousands separator")


def _either(text: str, decimal: str) -> float:
    value = _number(text, decimal)
    if value is None and decimal == ",":  # a point that cannot separate thousands, among decimal commas
        value = _number(text, ".")
    return value if value is not None and np.isfinite(value) else np.nan


def _number(text: str, decimal: str) -> float | None:
    other = "," if decimal == "." else "."
    if other in text and not GROUPED[decimal].fullmatch(text):
        return None
    plain = text.replace(other, "").replace(decimal, ".")
    return float(plain) if NUMBER.fullmatch(plain) else None
