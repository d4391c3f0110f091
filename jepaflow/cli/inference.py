"""`jepaflow embed` and `jepaflow predict`, with progress on stderr and files that are written a chunk at a time."""

import contextlib
import csv
import io
import math
import re
import tempfile
import time
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from jepaflow.cli.result import Repeated, Result, check_destination
from jepaflow.configs.support.files import replacing
from jepaflow.configs.support.text import counted

Columns = Mapping[str, np.ndarray]

SECONDS_A_LOG_LINE = 5
# A spreadsheet would run a cell that starts so. A plain number, such as the class -1, is harmless.
FORMULA = re.compile(r"(?![-+]\d+(\.\d+)?\Z)[=+\-@\t\r]")


class Counter:
    """One live line on a terminal; in a log, a line every few seconds."""

    def __init__(self) -> None:
        self.samples = self.unfamiliar = self._done = self._files = 0

    def on_file(self, done: int, files: int) -> None:
        self._done, self._files = done, files

    def follow(self, chunks: Iterable[Columns]) -> Iterator[Columns]:
        console, began = Console(stderr=True, markup=False, highlight=False), time.monotonic()
        bar, logged = Progress(BarColumn(20), TextColumn("{task.description}"), console=console, transient=True), 0
        line = bar.add_task("Reading…", total=None)
        with bar if console.is_terminal else contextlib.nullcontext():
            for chunk in chunks:
                self.samples += len(chunk["names"])
                self.unfamiliar += int(np.sum(chunk.get("unfamiliar", 0) == 1))
                seconds = max(time.monotonic() - began, 1e-3)
                text = f"{counted(self.samples, 'sample')}, {self.samples / seconds:,.0f} a second"
                if self._files > 1:
                    text += f", {self._done:,} of {self._files:,} files"
                    bar.update(line, completed=self._done, total=self._files)
                bar.update(line, description=text)
                if not console.is_terminal and seconds >= logged:
                    logged = int(seconds) + SECONDS_A_LOG_LINE
                    console.print(text)
                yield chunk


def write_npz(path: Path, chunks: Iterable[Columns], **constants: str) -> None:
    """As `numpy.savez` of the joined chunks. An array's header needs its length, so each waits in a file of its own."""
    with contextlib.ExitStack() as stack:
        spools: dict[str, IO[bytes]] = {}
        forms: dict[str, np.ndarray] = {}
        counts = []
        for chunk in chunks:
            counts.append(len(chunk["names"]))
            for key, values in chunk.items():
                if key not in spools:  # beside the output, since /tmp may be memory
                    spools[key] = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
                forms[key] = np.concatenate([forms.get(key, values[:0]), values[:0]])  # the widest names so far
                np.save(spools[key], values)
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            for key, form in forms.items():
                header = npy.header_data_from_array_1_0(form) | {"shape": (sum(counts), *form.shape[1:])}
                with spools[key] as spool, archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    npy.write_array_header_1_0(member, header)
                    spool.seek(0)
                    for _ in counts:
                        member.write(np.load(spool).astype(form.dtype, copy=False).tobytes())
            for key, value in constants.items():
                with archive.open(f"{key}.npy", "w") as member:
                    np.save(member, value)


def write_csv(path: Path, chunks: Iterable[Columns], classes: Sequence[str]) -> None:
    """A row for each sample. `probabilities` becomes a column `p_CLASS` for each class."""
    with replacing(path) as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text)
        for place, chunk in enumerate(chunks):
            columns: dict[str, np.ndarray] = {}
            for key, values in chunk.items():
                if key == "probabilities":
                    columns |= zip((f"p_{name}" for name in classes), values.T, strict=True)
                else:
                    columns["name" if key == "names" else key] = values
            if place == 0:
                writer.writerow(columns)
            writer.writerows(zip(*map(_cells, columns.values()), strict=True))
        text.detach()


def _cells(values: np.ndarray) -> list[str]:
    if values.dtype.kind == "U":
        return [f"'{text}" if FORMULA.match(text) else text for text in values.tolist()]
    digits = 6 if values.dtype == np.float32 else 12
    return ["" if math.isnan(value) else f"{value:.{digits}g}" for value in values.tolist()]


def embed(
    model: str,
    input: str,
    /,
    *,
    out: Path,
    tokens: bool = False,
    signal: str | None = None,
    set: Repeated = (),
    device: str = "auto",
) -> Result:
    """Embed images or recordings with a registered or a published model.

    Parameters
    ----------
    model
        A model URI, such as models:/digits@champion; hf:ID; or an exported .safetensors file.
    input
        A file or a folder.
    out
        The .npz file to write: embeddings, names and weights_hash.
    tokens
        Also write each patch's features, as `tokens`.
    signal
        For recordings: one group of channels alone, such as ppg.
    set
        KEY=VALUE, for how the input is read, such as data.range=[0,4095] or data.exclude=masks.
    device
        auto, the default, takes a GPU if there is one. Or cpu, mps, cuda or cuda:N.
    """
    check_destination(out, input)
    from jepaflow.model import Model, with_input_keys
    from jepaflow.tasks.registry.versions import load_model

    stored, counter = with_input_keys(load_model(model), set), Counter()
    features, weights_hash = stored.embedder(signal).features, stored.card.weights_hash
    chunks = counter.follow(Model(stored, counter.on_file, device).chunks(input, signal=signal))
    wanted = ({key: values for key, values in chunk.items() if tokens or key != "tokens"} for chunk in chunks)
    write_npz(out, wanted, weights_hash=weights_hash)
    data = {"out": str(out), "samples": counter.samples, "features": features, "weights_hash": weights_hash}
    return Result(data, f"Wrote {counter.samples:,} embeddings of {features} features to {out}.")


def predict(
    model: str,
    input: str,
    /,
    *,
    out: Path,
    target: str | None = None,
    whole: bool = False,
    set: Repeated = (),
    device: str = "auto",
) -> Result:
    """Label images or recordings with a registered model.

    Parameters
    ----------
    model
        A model URI, such as models:/digits@champion, or an exported .safetensors file.
    input
        A file or a folder.
    out
        The .csv file to write: each sample's name; its label and class probabilities, or its value; the confidence in
        that answer; and whether the sample is unfamiliar.
    target
        Which label to predict, where the model has several; by default the gate's, or all findings if it is one.
    whole
        One row for each volume, DICOM series, tiled image or record, rather than for each of its samples.
    set
        KEY=VALUE, for how the input is read, such as data.range=[0,4095] or data.exclude=masks.
    device
        auto, the default, takes a GPU if there is one. Or cpu, mps, cuda or cuda:N.
    """
    check_destination(out, input)
    from jepaflow.configs.support.text import counted, printable
    from jepaflow.model import Model, with_input_keys
    from jepaflow.models.encoders.hub import HUGGING_FACE
    from jepaflow.tasks.registry.card import published_has_no_head
    from jepaflow.tasks.registry.versions import load_model
    from jepaflow.tasks.run.summary import figure

    if model.startswith(HUGGING_FACE):  # before it is downloaded
        raise published_has_no_head(model)
    stored, counter = with_input_keys(load_model(model), set), Counter()
    head, findings = stored.predictor(target), stored.findings(target)
    write_csv(
        out,
        counter.follow(Model(stored, counter.on_file, device).predictions(input, target=target, whole=whole)),
        head.classes,
    )
    data = {
        "out": str(out),
        "samples": counter.samples,
        "target": head.target,
        "classes": list(head.classes),
        "weights_hash": stored.card.weights_hash,
        "unfamiliar": counter.unfamiliar if stored.detector else None,
        "findings": [{"name": each.target, "auroc": each.auroc, "threshold": each.threshold} for each in findings],
    }
    lines = [
        *(f"{each.target}: AUROC {figure(each.auroc, 'auroc')}, threshold {each.threshold:.3g}" for each in findings),
        f"Wrote {counted(counter.samples, 'prediction')} of {head.target} to {out}.",
    ]
    if counter.unfamiliar:
        lines.append(f"Marked as unfamiliar: {counter.unfamiliar:,} ({counter.unfamiliar / counter.samples:.0%}).")
    return Result(data, "\n".join(map(printable, lines)))
