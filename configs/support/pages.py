"""HTML templates, in which users' text stays text."""

import base64
from collections.abc import Callable
from pathlib import Path

import jinja2


def templates_beside(file: str, **filters: Callable[..., object]) -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(file).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= filters
    return environment


def png_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
