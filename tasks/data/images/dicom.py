"""DICOM through pydicom. Of a header's identifiers only hashes leave this file, and no error quotes one."""

import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from jepaflow.tasks.data.cache.hashing import key_of
from jepaflow.tasks.data.images.picture import medical_module
from jepaflow.tasks.data.images.pixels import Openable, Pictures, as_whole
from jepaflow.tasks.data.modality import Unusable

MAX_FILE_VALUES = 1_000_000_000  # a file is decoded whole
MAX_FRAMES = 100_000
PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
NOT_SCANS = ("SEG", "RTDOSE")  # modalities whose pixels are drawn on a scan
# What anonymisers put in the place of every patient's ID.
PLACEHOLDER = re.compile(r"anon(ym(ous|i[sz]ed))?|unknown|none|n/?a|removed|0*", re.IGNORECASE)
# By whether the file is implicit, and little-endian.
BARE_SYNTAXES = {
    (True, True): "1.2.840.10008.1.2",
    (False, True): "1.2.840.10008.1.2.1",
    (False, False): "1.2.840.10008.1.2.2",
}
_LOADING = threading.Lock()


def read(path: Openable) -> Pictures:
    with _dataset(path, defer_size=1024) as header:
        kind = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
        has_pixels = any(tag in header for tag in PIXEL_TAGS)
        if not has_pixels and (not kind or "Image Storage" in kind.name):
            raise EOFError
        if not has_pixels or header.get("Modality") in NOT_SCANS:
            raise Unusable("it holds no scan")
        count, height, width = int(header.get("NumberOfFrames") or 1), int(header.Rows), int(header.Columns)
        grey, inverted = (header.PhotometricInterpretation.startswith(word) for word in ("MONO", "MONOCHROME1"))
        palette = header.PhotometricInterpretation == "PALETTE COLOR"
        bits = header.RedPaletteColorLookupTableDescriptor[2] if palette else int(header.get("BitsStored", 32))
        fits = count * height * width <= MAX_FILE_VALUES and count <= MAX_FRAMES
        frames = [_Frame(header, index) for index in range(count if fits else 1)]
        patient = _patient(header)
        series = key_of(b"series ", str(header.get("SeriesInstanceUID", "")).encode())
        place = (frames[0].position, float(header.get("InstanceNumber") or 0))
        in_series = bool(header.get("SeriesInstanceUID"))
        plain = not grey or (bits <= 8 and not header.get("PixelRepresentation") and not frames[0].rescaled)
        # Without a window, an inverted image is turned over within all that its bits can hold.
        has_window = grey and (frames[0].has_window or (inverted and not plain))
    if not fits:
        raise ValueError(f"it is past the limit of {MAX_FILE_VALUES:,} values or {MAX_FRAMES:,} frames a DICOM file")
    frames.sort(key=lambda frame: frame.position)
    dtype = np.dtype(np.min_scalar_type(2**bits - 1) if plain else np.float32)

    def decoded(*, windowed: bool) -> Iterator[np.ndarray]:
        pixels = _pydicom().pixels
        with _dataset(path) as dataset:
            stored = pixels.pixel_array(dataset).reshape(-1, height, width, 1 if grey or palette else 3)
            for frame in frames:
                values = stored[frame.index]
                if palette:
                    values = pixels.apply_color_lut(values[..., 0], dataset)[..., :3]
                elif grey:
                    values = frame.shown(values) if windowed else frame.measured(values)
                yield (values if windowed else values.astype(dtype, copy=False))[None]

    return Pictures(
        *(count, height, width, 1 if grey else 3, dtype, 2**bits - 1 if plain else None),
        chunks=lambda: decoded(windowed=False),
        inverted=inverted,
        medical=True,
        windowed=(lambda: decoded(windowed=True)) if has_window else None,
        origin=(lambda: patient) if patient else None,
        place=(series, place) if in_series else None,
    )


class _Frame:
    """One frame's rescale, window and position. An enhanced file has them for each frame, or shared among all."""

    def __init__(self, header: Any, index: int) -> None:
        own = header.get("PerFrameFunctionalGroupsSequence") or []
        groups = [*own[index : index + 1], *(header.get("SharedFunctionalGroupsSequence") or [])]

        def item(sequence: str) -> Any:
            return next((group.get(sequence)[0] for group in groups if group.get(sequence)), header)

        self.index, self._rescale, self._voi = (
            index,
            item("PixelValueTransformationSequence"),
            item("FrameVOILUTSequence"),
        )
        self._slope, self._intercept = (
            _first(self._rescale, "RescaleSlope", 1),
            _first(self._rescale, "RescaleIntercept", 0),
        )
        self.rescaled = (self._slope, self._intercept) != (1, 0) or "ModalityLUTSequence" in self._rescale
        self._centre, self._width = _first(self._voi, "WindowCenter", 0), _first(self._voi, "WindowWidth", 0)
        self.has_window = self._width > 0 or bool(self._voi.get("VOILUTSequence"))
        levels = 2 ** int(header.get("BitsStored", 16))
        self._ends = np.array([0, levels - 1]) - levels // 2 * int(header.get("PixelRepresentation") or 0)
        corner = item("PlanePositionSequence").get("ImagePositionPatient")
        axes = item("PlaneOrientationSequence").get("ImageOrientationPatient")
        self.position = 0.0
        if corner and axes:  # along the slices' normal, towards the patient's left, back or head
            normal = np.cross(*np.array(axes, float).reshape(2, 3))
            self.position = round(float(normal @ np.array(corner, float) * np.sign(max(normal, key=abs))), 3)

    def measured(self, stored: np.ndarray) -> np.ndarray:
        if self._rescale.get("ModalityLUTSequence"):
            return _pydicom().pixels.apply_modality_lut(stored, self._rescale)
        return stored * self._slope + self._intercept

    def shown(self, stored: np.ndarray) -> np.ndarray:
        """By PS3.3 C.11.2. pydicom's own windowing gives no fixed scale, and does not look into an enhanced file."""
        values, function = self.measured(stored), self._voi.get("VOILUTFunction") or "LINEAR"
        if table := self._voi.get("VOILUTSequence"):
            levels = _pydicom().pixels.apply_voi(np.rint(values).astype(np.int32), self._voi)
            return as_whole(levels.astype(np.float32), 2 ** table[0].LUTDescriptor[2] - 1)
        if not self.has_window:
            return as_whole(values, *sorted(self.measured(self._ends), reverse=True))
        if function == "SIGMOID":
            return as_whole(np.tanh(2 * (values - self._centre) / self._width), 1, -1)
        black = self._centre - self._width / 2
        return as_whole(
            values, black + (self._width if function == "LINEAR_EXACT" else max(self._width - 1, 1e-3)), black
        )


def _first(item: Any, keyword: str, default: float) -> float:
    value = item.get(keyword)
    return default if value in (None, "") else float(np.ravel(value)[0])


def _patient(header: Any) -> int | None:
    """The study stands in for a patient whose ID was removed."""
    patient = str(header.get("PatientID") or "").strip()
    name = str(header.get("StudyInstanceUID") or "") if PLACEHOLDER.fullmatch(patient) else patient
    return key_of(b"patient ", name.casefold().encode()) if name else None


@contextmanager
def _dataset(path: Openable, defer_size: int | None = None) -> Iterator[Any]:
    """pydicom's errors may quote any part of a header, so their text is not passed on."""
    pydicom, syntax = _pydicom(), ""
    with path.open("rb") as file:
        try:
            dataset = pydicom.dcmread(file, defer_size=defer_size, force=True)
            if not dataset.file_meta.get("TransferSyntaxUID"):  # written without the file's preamble
                dataset.file_meta.TransferSyntaxUID = BARE_SYNTAXES[dataset.original_encoding]
            known = dataset.file_meta.TransferSyntaxUID
            syntax = f", or pixels in {known.name} cannot be decoded" if not defer_size and known.keyword else ""
            yield dataset
        except Unusable:
            raise
        except Exception:
            raise ValueError(f"the DICOM file is truncated or damaged{syntax}") from None


def _pydicom() -> ModuleType:
    with _LOADING:
        return _configured()


@cache
def _configured() -> ModuleType:
    pydicom = medical_module("pydicom", "DICOM")
    # Its complaints about a header quote the value, which may be a name.
    pydicom.config.settings.reading_validation_mode = pydicom.config.IGNORE
    warnings.filterwarnings("ignore", module="pydicom")
    logging.getLogger("pydicom").propagate = False
    uid = pydicom.uid
    for syntax in (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes):
        with suppress(NotImplementedError):
            pydicom.pixels.get_decoder(syntax).add_plugin("imagecodecs", (__name__, "decode_frame"))
    return pydicom


def is_available(syntax: str) -> bool:
    """This and `decode_frame` are a pydicom plugin, for what Pillow lacks: lossless and 12-bit JPEG, JPEG-LS, HTJ2K."""
    return True


def decode_frame(content: bytes, runner: Any) -> bytes:
    import imagecodecs

    uid, syntax = _pydicom().uid, runner.transfer_syntax
    # A stream that claims to be larger than the header says does not fit, and so takes no memory.
    out: Any = bytearray(runner.rows * runner.columns * runner.samples_per_pixel * max(2, runner.bits_allocated // 8))
    if syntax in uid.JPEG2000TransferSyntaxes:
        pixels = imagecodecs.jpeg2k_decode(content, out=out)
    elif syntax in uid.JPEGLSTransferSyntaxes:
        pixels = imagecodecs.jpegls_decode(content, out=out)
    else:  # the same space in and out, since pydicom converts the colours
        space = "RGB" if runner.samples_per_pixel == 3 else None
        pixels = imagecodecs.jpeg8_decode(content, colorspace=space, outcolorspace=space, out=out)
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    return pixels.tobytes()
