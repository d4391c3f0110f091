import gzip
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from jepaflow.configs.data import DataConfig
from jepaflow.configs.support.errors import InputError
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.images import idx
from jepaflow.tasks.data.inputs import read_inputs
from jepaflow.tasks.data.samples import Samples

COLOUR = np.random.default_rng(0).integers(0, 256, (10, 14, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]
OPAQUE = np.dstack([COLOUR, np.full_like(GREY, 255)])
STACK = np.random.default_rng(1).integers(0, 256, (6, 10, 14, 3), dtype=np.uint8)


def spec_of(channels=3, size=(10, 14)):
    names = tuple(map(str, range(channels)))
    return InputSpec(kind="image", channels=names, size=size, mean=(0,) * channels, std=(1,) * channels)


def read(source, **options):
    return np.concatenate([chunk.x for chunk in read_inputs(source, spec_of(**options), DataConfig())])


def expected(images):
    return np.broadcast_to(images.transpose(0, 3, 1, 2), (len(images), 3, 10, 14)) / np.float32(255)


def pillow(pixels, mode=None, **options):
    return lambda path: Image.fromarray(pixels).convert(mode).save(path, **options)


def tiff(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **options)


def idx_bytes(array, code=8):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


COPIES = {
    "plain.png": (COLOUR, pillow(COLOUR)),
    "alpha.png": (COLOUR, pillow(OPAQUE)),
    "palette.png": (COLOUR, lambda path: Image.fromarray(COLOUR).quantize(256).save(path)),
    "deep.png": (COLOUR, lambda path: path.write_bytes(imagecodecs.png_encode(OPAQUE * np.uint16(257)))),
    "png-inside.JPG": (COLOUR, pillow(COLOUR, format="PNG")),
    "png-inside.tif": (COLOUR, pillow(COLOUR, format="PNG")),
    "lossless.webp": (COLOUR, pillow(COLOUR, lossless=True)),
    "plain.bmp": (COLOUR, pillow(COLOUR)),
    "cmyk.tif": (COLOUR, pillow(COLOUR, "CMYK")),
    "alpha.tif": (COLOUR, pillow(OPAQUE, compression="tiff_lzw")),
    "deep.tiff": (COLOUR, tiff(COLOUR * np.uint16(257), byteorder=">")),
    "float.tif": (COLOUR, tiff(COLOUR / np.float32(255), photometric="rgb")),
    "planes.tif": (COLOUR, tiff(COLOUR.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")),
    "imagej.tif": (COLOUR, tiff(COLOUR.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"})),
    "grey.gif": (GREY, pillow(GREY)),
    "grey-alpha.png": (GREY, pillow(GREY, "LA")),
    "grey-deep.png": (GREY, lambda path: Image.fromarray(GREY * np.uint16(257)).save(path)),
    "grey-deep.pgm": (GREY, lambda path: Image.fromarray(GREY * np.uint16(257)).save(path)),
    "inverted.tif": (GREY, tiff(255 - GREY, photometric="miniswhite")),
    "inverted-deep.tif": (GREY, tiff((255 - GREY) * np.uint16(257), photometric="miniswhite")),
    "bits.png": ((GREY > 127) * np.uint8(255), pillow(GREY > 127)),
    "bits.tif": ((GREY > 127) * np.uint8(255), pillow(GREY > 127)),
}


@pytest.mark.parametrize("name", COPIES)
def test_every_format_mode_and_depth_reads_like_its_clean_twin(tmp_path, name):
    pixels, write = COPIES[name]
    write(tmp_path / name)
    np.testing.assert_array_equal(read(tmp_path / name), expected(np.atleast_3d(pixels)[None]))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "palette.tif"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_pictures_are_turned_upright(tmp_path, name, orientation):
    turns = Image.Transpose
    stored = {2: turns.FLIP_LEFT_RIGHT, 3: turns.ROTATE_180, 4: turns.FLIP_TOP_BOTTOM, 5: turns.TRANSPOSE}
    stored |= {6: turns.ROTATE_90, 7: turns.TRANSVERSE, 8: turns.ROTATE_270}
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.fromarray(COLOUR).transpose(stored[orientation])
    (image.quantize(256) if "palette" in name else image).save(tmp_path / name, exif=exif)
    np.testing.assert_array_equal(read(tmp_path / name), expected(COLOUR[None]))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "premultiplied.tif"])
def test_what_is_transparent_lies_on_white(tmp_path, name):
    fifth = np.dstack([COLOUR // 5 * 5, np.full_like(GREY, 51)])
    if name == "premultiplied.tif":
        tifffile.imwrite(tmp_path / name, np.dstack([COLOUR // 5, fifth[..., 3]]), extrasamples=["assocalpha"])
    else:
        Image.fromarray(fifth).save(tmp_path / name)
    np.testing.assert_array_equal(read(tmp_path / name), expected(COLOUR[None] // 5 + 204))


def test_pages_written_one_by_one_are_all_read_but_not_a_preview(tmp_path):
    for page in (*STACK, STACK[0, :2, :2]):
        tifffile.imwrite(tmp_path / "a.tif", page, append=True, photometric="rgb")
    np.testing.assert_array_equal(read(tmp_path / "a.tif"), expected(STACK))


def test_a_dark_signed_tiff_is_on_the_scale_of_a_bright_one(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", GREY.astype(np.int16))
    np.testing.assert_array_equal(np.rint(read(tmp_path / "a.tif", channels=1) * 65535)[0, 0], GREY)


@pytest.mark.parametrize(
    ("name", "bands", "write", "hinted"),
    [
        ("npy", 6, lambda path, x: np.save(path, x.transpose(1, 2, 0)), False),
        ("npy", 6, np.save, True),
        ("tif", 6, tifffile.imwrite, True),
        ("tif", 4, lambda path, x: tifffile.imwrite(path, x.transpose(1, 2, 0), photometric="rgb"), True),
    ],
)
def test_bands_are_read_as_bands_or_the_notes_say_how(prepare, picture, names, tmp_path, name, bands, write, hinted):
    (root := tmp_path / "tiles").mkdir()
    for seed in range(3):
        write(root / f"{seed}.{name}", picture(seed, (bands, 24, 24)))
    assert (f"set data.channels: {bands}" in prepare(root, holdout=0.01).notes[0]) == hinted
    data = prepare(root, holdout=0.01, channels=bands if hinted else "auto")
    assert "data.channels" not in data.notes[0]
    train = data.sites[0].train
    wanted = np.stack([picture(int(name[0]), (bands, 24, 24)) for name in names(train)])
    np.testing.assert_array_equal(np.rint(Samples(train).batch(np.arange(3)).x.numpy() * 255), wanted)
    np.testing.assert_array_equal(read(root, channels=bands, size=(24, 24))[0] * 255, picture(0, (bands, 24, 24)))


@pytest.mark.parametrize(
    ("content", "what"),
    [(b"\0\0\0\x18ftypheic", "HEIC"), (bytes(128) + b"DICM", "DICOM"), (b"<!DOCTYPE html>", "a web page")],
)
def test_a_file_that_is_something_else_is_named_as_that(tmp_path, content, what):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(InputError, match=what):
        read(tmp_path / "a.jpg")


@pytest.mark.parametrize("channels", [3, 6])
def test_sixteen_bit_channels_keep_their_low_bits_in_the_cache(prepare, tmp_path, names, channels):
    deep = np.random.default_rng(0).integers(0, 4096, (5, 8, 8, channels), dtype=np.uint16)
    (tmp_path / "scans").mkdir()
    for index, scan in enumerate(deep):
        tifffile.imwrite(tmp_path / f"scans/{index}.tif", scan, photometric="minisblack", planarconfig="contig")
    train = prepare(tmp_path / "scans").sites[0].train
    x = Samples(train).batch(np.array([0])).x.numpy()[0]
    np.testing.assert_array_equal(np.rint(x * 4095), deep[int(names(train)[0][0])].transpose(2, 0, 1))


def test_mixed_sizes_shapes_and_modes_become_one_shape(prepare, folder, picture):
    root = folder(["a.png"])
    for seed, shape in enumerate([(40, 9), (20, 20), (1, 1), (20, 20)]):
        Image.fromarray(picture(seed, shape)).save(root / f"{seed}.png")
    assert prepare(root, holdout=0.01).spec.shape == (3, 20, 20)


ARRAYS = {
    "last": STACK,
    "first": STACK.transpose(0, 3, 1, 2),
    "fortran": np.asfortranarray(STACK),
    "unit floats": STACK / 255,
    "half floats": (STACK / 255).astype(np.float16),
    "byte floats": STACK.astype(">f4"),
    "long integers": STACK.astype(np.int64),
    "sixteen bits": STACK * np.uint16(257),
    "opaque alpha": np.concatenate([STACK, np.full_like(STACK[..., :1], 255)], 3),
}


@pytest.mark.parametrize("form", ARRAYS)
def test_arrays_read_alike_in_memory_and_from_files(tmp_path, form):
    np.save(tmp_path / "a.npy", ARRAYS[form])
    np.savez_compressed(tmp_path / "a.npz", images=ARRAYS[form])
    for source in (ARRAYS[form], tmp_path / "a.npy", tmp_path / "a.npz"):
        np.testing.assert_array_equal(read(source), expected(STACK))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (STACK / 128 - 1, "run from -1 to .* set data.range"),
        (STACK * np.nan, "NaN"),
        (np.zeros(9), "not that of images"),
        (np.zeros((0, 8, 8)), "no images"),
        (np.zeros((2, 8, 8, 5)), "5 channels where 3"),
        (np.full((2, 8, 8), None), "not numbers"),
    ],
)
def test_an_array_that_is_not_plainly_images_is_refused(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.npy")


def test_labels_stored_with_arrays_stay_with_their_images(prepare, tmp_path, labels):
    codes = np.array([0, 1, 2, 2, 1, 0], np.uint8)
    halves = {"train_images": STACK[:4], "test_images": STACK[4:]}
    np.savez(tmp_path / "medmnist.npz", **halves, train_labels=codes[:4, None], test_labels=codes[4:, None])
    np.savez(tmp_path / "one-hot.npz", x=STACK, y=np.eye(3)[codes])
    np.save(tmp_path / "images.npy", STACK)
    np.save(tmp_path / "labels.npy", codes)
    (tmp_path / "a-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(STACK[..., 0])))
    (tmp_path / "a-labels-idx1-ubyte").write_bytes(idx_bytes(codes))
    for name in ("medmnist.npz", "one-hot.npz", "images.npy", "a-images-idx3-ubyte.gz"):
        assert labels(prepare(tmp_path / name)) == {f"{name}[{row}]": str(code) for row, code in enumerate(codes)}
    np.save(tmp_path / "labels.npy", codes[:5])
    with pytest.raises(InputError, match="6 images and 5 labels"):
        prepare(tmp_path / "images.npy")


@pytest.mark.parametrize(("label_bytes", "meta"), [(1, "batches.meta.txt"), (2, "fine_label_names.txt")])
def test_cifar_binaries_are_read_with_their_class_names(prepare, tmp_path, picture, labels, label_bytes, meta):
    rows = picture(0, (4, label_bytes + 3072))
    rows[:, :label_bytes] = [[0], [1], [1], [0]]
    rows.tofile(tmp_path / "batch.bin")
    (tmp_path / meta).write_text("tall ship\r\nfrog\r\n\r\n", "utf-16")
    x = read(tmp_path / "batch.bin", size=(32, 32))
    np.testing.assert_array_equal(np.rint(x * 255).reshape(4, -1), rows[:, label_bytes:])
    assert labels(prepare(tmp_path / "batch.bin"))["batch.bin[1]"] == "frog"


@given(st.sampled_from(list(idx.DTYPES)), st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_idx_files_come_back_as_written_and_any_other_length_is_refused(tmp_path, code, shape, data):
    array = data.draw(arrays(idx.DTYPES[code], tuple(shape)))
    content, path = idx_bytes(array, code), tmp_path / "a.idx"
    path.write_bytes(content)
    np.testing.assert_array_equal(idx.read_array(path), array)
    for damaged in (content[: data.draw(st.integers(0, len(content) - 1))], content + b"\0"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"truncated|header"):
            idx.read_array(path)
