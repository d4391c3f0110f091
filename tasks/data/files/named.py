"""The data sets that have a name. Each becomes an ordinary file for the ordinary readers."""

import hashlib
import io
import urllib.request
from collections.abc import Callable, Mapping
from http.client import HTTPException
from pathlib import Path

import numpy as np

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.files import locked, write_atomically

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
FASHION_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
FASHION_IMAGES = "train-images-idx3-ubyte.gz"
FASHION_MD5 = {  # as published with the data
    FASHION_IMAGES: "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
}
MAX_DOWNLOAD_BYTES = 64 << 20  # the larger file has 26 MB
TIMEOUT_SECONDS = 60


def digits(folder: Path) -> Path:
    path = folder / "digits.npz"
    if not path.exists():
        from sklearn.datasets import load_digits

        loaded, content = load_digits(), io.BytesIO()
        np.savez(content, images=np.rint(loaded.images * (255 / 16)).astype(np.uint8), labels=loaded.target)
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content.getvalue())
    return path


def fashion_mnist(folder: Path) -> Path:
    """The 60,000 training images: Debian's copy, else a download."""
    if all((DEBIAN_FOLDER / name).is_file() for name in FASHION_MD5):
        return DEBIAN_FOLDER / FASHION_IMAGES
    download(FASHION_URL, FASHION_MD5, folder / "fashion-mnist")
    return folder / "fashion-mnist" / FASHION_IMAGES


def download(base_url: str, checksums: Mapping[str, str], folder: Path) -> None:
    """A file reaches the folder only whole and with the right MD5."""
    with locked(folder / ".lock"):
        for name, expected in checksums.items():
            if (folder / name).exists():
                continue
            fix = f"Install Debian's dataset-fashion-mnist, or put the file in {folder}."
            try:
                with urllib.request.urlopen(base_url + name, timeout=TIMEOUT_SECONDS) as response:
                    content = response.read(MAX_DOWNLOAD_BYTES)
            except (OSError, HTTPException) as error:
                raise InputError(f"{base_url}{name}: the download failed ({error}). {fix}") from error
            found = hashlib.md5(content, usedforsecurity=False).hexdigest()
            if found != expected:
                raise InputError(f"{base_url}{name}: its MD5 is {found}, not the published {expected}. {fix}")
            write_atomically(folder / name, content)


NAMED: dict[str, Callable[[Path], Path]] = {"digits": digits, "fashion-mnist": fashion_mnist}
