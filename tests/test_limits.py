"""Input past each limit in docs/limits.md is refused, by a process that has little memory and time to do it in."""

import gzip
import json
import os
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import tifffile
from PIL import Image

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")]

CAPPED = """
import json, pathlib, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
from jepaflow import InputError, IntegrityError
from jepaflow.configs.loading import load_config
from jepaflow.configs.sharding import ShardingConfig
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.labels.tables import read_table
from jepaflow.tasks.sharding.files import split, verify

cache = pathlib.Path("cache")
readers = {
    "image": lambda path: prepare_data(load_config({"data": {"source": path}}), cache),
    "signal": lambda path: prepare_data(load_config({"data": {"source": path, "kind": "signal"}}), cache),
    "table": read_table,
    "config": load_config,
    "weights": lambda path: split(path, cache / "shards", ShardingConfig()),
    "shards": verify,
}
said = {}
for name in sys.argv[1:]:
    try:
        readers[name.split("-")[0]](pathlib.Path(name))
    except (InputError, IntegrityError) as error:
        said[name] = str(error)
print(json.dumps(said))
"""


def text(content):
    return lambda path: path.write_text(content)


def sparse(size, head=b""):
    def write(path):
        path.write_bytes(head)
        os.truncate(path, size)

    return write


def repeated(piece, times):
    return lambda path: path.write_bytes(gzip.compress(piece) * times)


def png(side):
    def write(path):
        Image.new("RGB", (1, 1)).save(path)
        content = bytearray(path.read_bytes())
        content[16:24] = struct.pack(">II", side, side)
        content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
        path.write_bytes(content)

    return write


def array(shape, fortran=False):
    def write(path):
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": fortran, "shape": shape})

    return write


def tiff(shape):
    return lambda path: tifffile.imwrite(path, shape=shape, dtype=np.uint8, photometric="minisblack")


def slide(path):
    tifffile.imwrite(path, np.zeros((16, 16), np.uint8), tile=(16, 16), metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength"):
            file.pages[0].tags[tag].overwrite(300_000)


def dicom(path):
    import pydicom

    dataset = pydicom.dcmread(Path(pydicom.__file__).parent / "data/test_files/CT_small.dcm")
    dataset.NumberOfFrames = 2_000_000_000
    dataset.save_as(path)


def nifti(path):
    import nibabel

    header = nibabel.Nifti1Header()
    header.set_data_shape((2_000, 2_000, 2_000))
    path.write_bytes(header.binaryblock + bytes(4))


def shard(path):
    entry = tarfile.TarInfo("a.png")
    entry.size = 1 << 32
    sparse(entry.size + 10_240, entry.tobuf())(path)


def wide_workbook(path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "id", "x"
    book.save(path)


def large_workbook(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("xl/sharedStrings.xml", "")
        archive.filelist[0].file_size = 1 << 30


def manifest(path):
    path.mkdir()
    sparse(1 << 32)(path / "manifest.json")


SIGNALS = "".join(f"a.dat 16 1000 16 0 0 0 0 {name}\n" for name in ("II", "PLETH"))
ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(15))
SITES = "federation:\n  sites:\n" + "".join(f"    s{n}: {{}}\n" for n in range(10_001))
CASES = {
    "image-large.png": (png(9_000), "limit of 80,000,000 pixels"),
    "image-vast.png": (png(100_000), "limit of 80,000,000 pixels"),
    "image-large.tif": (tiff((40_000, 40_000)), "limit of 80,000,000 pixels"),
    "image-stack.tif": (tiff((100, 5_000, 5_000)), "limit of 1,000,000,000 values"),
    "image-slide.svs": (slide, "limit of 40,000,000,000 pixels"),
    "image-frames.dcm": (dicom, "limit of 1,000,000,000 values"),
    "image-volume.nii": (nifti, "limit of 320,000,000 voxels"),
    "image-shard.tar": (shard, "limit of 1,024 MiB"),
    "image-bands.npy": (array((9, 600, 2_000, 2_000)), "512 channels"),
    "image-fortran.npy": (array((10**6, 64, 64), fortran=True), "over 2 GiB"),
    "image-large.idx": (sparse(16, struct.pack(">HBB3I", 0, 8, 3, 1, 2**31, 2**31)), "limit of 80,000,000 pixels"),
    "signal-long.hea": (text(f"a 2 125 {10**12}\n{SIGNALS}"), "limit of 5,000,000,000"),
    "signal-header.hea": (sparse(1 << 32), "limit of 16 MiB"),
    "signal-leap.csv": (text("t,II,PLETH\n0,1,1\n0.01,2,2\n0.02,1,1\n9e7,2,2\n"), "limit of 5,000,000,000"),
    "table-rows.csv.gz": (repeated(b"a,b\n" * 10**6, 1000), "10,000,000 rows"),
    "table-cells.csv.gz": (repeated((b"a," * 999 + b"a\n") * 1000, 1000), "50,000,000 cells"),
    "table-bytes.csv.gz": (repeated(b"a" * 10**7, 1000), "512 MiB"),
    "table-wide.csv.gz": (repeated(b"a," * 10**6, 40), "2,000 columns"),
    "table-ragged.csv": (text("a," * 1999 + "a\n" + "b\n" * 30_000), "50,000,000 cells"),
    "table-wide.jsonl": (text(json.dumps(dict.fromkeys(map(str, range(2_001)), 1))), "2,000 columns"),
    "table-wide.xlsx": (wide_workbook, "2,000 columns"),
    "table-large.xlsx": (large_workbook, "512 MiB"),
    "config-bytes.yaml": (sparse(1 << 32), "4,000,000 bytes"),
    "config-deep.yaml": (text("[" * 10**6), "20 deep"),
    "config-values.yaml": (text("[" + "1," * 1_900_000 + "]"), "200,000 values"),
    "config-aliases.yaml": (text(ALIASES), "200,000 values"),
    "config-sites.yaml": (text("federation: {sites: 1000000000}"), "10000"),
    "config-names.yaml": (text(SITES), "10000"),
    "config-size.yaml": (text("data: {image_size: 100000}"), "4096"),
    "config-window.yaml": (text("data: {signals: {window: 1e9}}"), "1,000,000 samples"),
    "weights-header.safetensors": (sparse(1 << 33, (1 << 32).to_bytes(8, "little")), "limit of 16 MiB"),
    "shards-manifest": (manifest, "limit of 32 MiB"),
}


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    for module in ("wfdb", "pydicom", "nibabel"):
        pytest.importorskip(module)
    folder = tmp_path_factory.mktemp("limits")
    (folder / "a.dat").touch()
    for name, (write, _) in CASES.items():
        write(folder / name)
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # each thread's buffers count against the cap
    line = [sys.executable, "-c", CAPPED, *CASES]
    return json.loads(subprocess.check_output(line, cwd=folder, env=os.environ | threads))


@pytest.mark.parametrize("name", CASES)
def test_input_past_a_limit_is_refused_with_its_name_and_the_limit(said, name):
    assert name in said[name]
    assert CASES[name][1] in said[name]
