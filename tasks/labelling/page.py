"""The pictures of a table's samples: one HTML page that needs nothing else."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.pages import png_url, templates_beside
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.labels.suggested import NAME
from jepaflow.tasks.data.thumbnails import sample_pictures
from jepaflow.tasks.evaluation.pool import Pool

PICTURE_SIDE = 224
GENERATOR = '<meta name="generator" content="jepaflow suggest">'


@dataclass(frozen=True)
class Gallery:
    """Some samples, and what is said of each."""

    pool: Pool
    rows: list[dict[str, Any]]


def check_page(table: Path) -> None:
    page = table.with_suffix(".html")
    if page.exists() and not (page.is_file() and GENERATOR.encode() in page.read_bytes()):
        raise InputError(f"--out {table}: its page would replace {page}, which is another file. Choose another name.")


def write_page(table: Path, source: Path, spec: InputSpec, classes: Sequence[str], **galleries: Gallery) -> Path:
    def figures(gallery: Gallery) -> Iterator[dict[str, Any]]:
        pictures = (png for x in gallery.pool.inputs() for png in sample_pictures(x.numpy(), spec, PICTURE_SIDE))
        for row, png in zip(gallery.rows, pictures, strict=True):
            file = source / row[NAME]
            link = f"./{quote(os.fsencode(os.path.relpath(file, table.parent)))}" if file.is_file() else None
            yield row | {"png": png_url(png), "link": link}

    environment = templates_beside(__file__)
    shown = {name: list(figures(gallery)) for name, gallery in galleries.items()}
    values = {"generator": GENERATOR, "table": table.name, "classes": classes, "traces": spec.rate is not None}
    page = table.with_suffix(".html")
    write_atomically(
        page, environment.get_template("page.html.jinja").render(channels=spec.channels, **values, **shown)
    )
    return page
