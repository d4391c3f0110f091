"""Uploaded files become predictions: they are saved under their own names, and read just as `predict` reads them."""

import math
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import HTTPException, UploadFile

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.text import printable
from jepaflow.serving.following import Version
from jepaflow.tasks.data.files.parallel import attempt
from jepaflow.tasks.data.modality import Modality

# A small compressed stack or array can hold millions. This many make an answer of a few megabytes.
MAX_SAMPLES = 10_000
MAX_NAME_BYTES = 255  # a file system's
# Advice that a caller cannot follow, since the config is the server's.
ADVICE_TO_SKIP = re.compile(r" Remove it, or set data\.on_unreadable: skip\.")


def predictions_for(uploads: Sequence[UploadFile], version: Version) -> list[dict[str, Any]]:
    """In the order of the files. Each is read on its own, so that none is passed over in silence."""
    rows: list[dict[str, Any]] = []
    classes = version.model.classes(version.target)
    with tempfile.TemporaryDirectory() as folder:
        for path in _without_parts(list(_saved(uploads, Path(folder))), version.modality):
            try:
                for chunk in version.model.predictions(path, target=version.target):
                    rows += _rows(chunk, classes)
                    if len(rows) > MAX_SAMPLES:
                        noun = version.modality.sample
                        raise HTTPException(413, f"The files hold over {MAX_SAMPLES:,} {noun}s. Send fewer at a time.")
            except InputError as error:
                raise HTTPException(422, ADVICE_TO_SKIP.sub("", str(error)).replace(f"{path.parent}/", "")) from None
    return rows


def _saved(uploads: Sequence[UploadFile], folder: Path) -> Iterator[Path]:
    """Files lie side by side, as a WFDB record needs, unless their names are the same."""
    seen: Counter[str] = Counter()
    for upload in uploads:
        name = re.split(r"[/\\]", upload.filename or "")[-1]
        if name in ("", ".", "..") or "\0" in name or len(os.fsencode(name)) > MAX_NAME_BYTES:
            raise HTTPException(422, f"'{printable(name[:80])}' is not a file's name. Send each file with its own.")
        path = folder / str(seen[name.casefold()]) / name
        seen[name.casefold()] += 1
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as file:
            shutil.copyfileobj(upload.file, file)
        yield path


def _without_parts(paths: list[Path], modality: Modality) -> list[Path]:
    """A record's `.dat` is read through its `.hea`."""
    listings = {path: attempt(partial(modality.parts, path)) for path in paths}
    parts = {part for path, listing in listings.items() if isinstance(listing, list) for part in set(listing) - {path}}
    return [path for path in paths if path not in parts] or paths


def _rows(chunk: Mapping[str, np.ndarray], classes: Sequence[str]) -> Iterator[dict[str, Any]]:
    for values in zip(*(column.tolist() for column in chunk.values()), strict=True):
        row = {"name" if key == "names" else key: _known(value) for key, value in zip(chunk, values, strict=True)}
        if classes:
            row["probabilities"] = dict(zip(classes, map(_known, row["probabilities"]), strict=True))
        yield row


def _known(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
