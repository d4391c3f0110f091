"""Value ranges: the one that a source's files share, and warnings where files or sites do not fit the model."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from jepaflow.configs.support.text import counted, listed
from jepaflow.models.inputs import InputSpec, ValueRange
from jepaflow.tasks.data.images.pixels import ROUNDING
from jepaflow.tasks.data.images.survey import Survey, span_of, typical
from jepaflow.tasks.data.modality import Layout

Bounds = tuple[float, float]
COVERED = {"floats": ("floats",), "deep": ("floats", "deep"), "all": ("floats", "deep", "bytes")}
USUAL_WHITES = (1, 255, 65535)
SENSOR_WHITES = (1, 255, 1023, 4095, 16383, 65535)
UNDERSHOOT = 0.1  # of white: resampling leaves values this far below 0, and signed data goes further
FAINT = 12  # 12 bits fill a 16th of 16
FLAT = 1000  # reflectances among Hounsfield units; no scene has so little contrast
# How much darker than the model's bright pixels (mean + std) a file's brightest must be. 14 bits in 16 are 4 times
# darker; 8-bit files have no such doubt, so only a dark that no ordinary photograph has counts for them.
DARKER = {"deep": 2.5, "bytes": 6.0}
BRIGHTER = 8  # standard deviations above the model's mean, and times that mean
APART = 4  # between two bodies of data, in brightness; contrast varies twice as much
FIX = "Set data.range to the values that stand for black and white"


def covers(span: ValueRange | None, kind: str) -> bool:
    return span is not None and kind in COVERED[span.covers]


def choose_range(
    stated: Bounds | None, surveys: Sequence[Survey], model: InputSpec | None, *, training: bool
) -> ValueRange | None:
    """The stated one, else the model's, else a guess. For a model that is only used, files whose type has a white
    keep it: a dark image cannot be told from one with fewer bits."""
    measured, known = [each for each in surveys if each.peak is not None], model.range if model else None
    if stated and not (known and known.stated and known.bounds == stated):
        bytes_too = stated[0] >= 0 and stated[1] <= 255 and all(each.kind == "bytes" for each in surveys)
        seen = _rounded(*span_of(measured)) if measured else None
        return ValueRange(low=stated[0], high=stated[1], covers="all" if bytes_too else "deep", stated=True, seen=seen)
    if known or not measured:
        return known
    if model is None or not model.mean or any(each.medical for each in measured):
        return _guessed(measured)
    assumed = _assumed([each for each in measured if each.white is None], model)
    white = max(each.white or (assumed.high if assumed else 0) for each in measured)
    low, high = span_of(measured)
    # Release 0.1.0 trained on 12 bits in 16 as they were, and such a model expects them so.
    as_trained = white and low >= 0 and _suits(model, (high - low) / white, 1)
    return assumed if as_trained or not training else _guessed(measured)


def with_range(layout: Layout, span: ValueRange | None, *, own: bool) -> Layout:
    """`own` says that the range is the data's, and not only the model's."""
    settings = layout.settings | ({"own_range": True} if own and span else {})
    dtype = "uint16" if span and span.bounds != (0, 255) else layout.dtype
    return Layout(spec=layout.spec.model_copy(update={"range": span}), dtype=dtype, settings=settings)


def _guessed(measured: Sequence[Survey]) -> ValueRange | None:
    """Files that fill half of their type's range, or of 0–1 or 0–255, keep that. Any others share their own span."""
    by_white = defaultdict(list)
    for each in measured:
        by_white[each.white].append(each)
    whites = {white: _filled(span_of(files), [white] if white else USUAL_WHITES) for white, files in by_white.items()}
    if all(whites.values()):
        return ValueRange(low=0, high=usual, covers="floats") if (usual := whites.get(None)) else None
    low, high = span_of(measured)
    if low == high:
        return None
    low, high = (0, white) if (white := _filled((low, high), SENSOR_WHITES)) else _rounded(low, high)
    return ValueRange(low=low, high=high)


def _filled(span: Bounds, whites: Sequence[int]) -> int | None:
    low, high = span
    return next(
        (one for one in whites if low >= -ROUNDING and one / 2 <= high - low <= high + ROUNDING <= one + 2 * ROUNDING),
        None,
    )


def _rounded(low: float, high: float) -> Bounds:
    """Outwards to two digits of the span, so that more data seldom changes it."""
    step = 10.0 ** (math.floor(math.log10(high - low or 1)) - 1)
    low, high = math.floor(round(low / step, 4)) * step, math.ceil(round(high / step, 4)) * step
    return float(f"{low:.12g}"), float(f"{high:.12g}")


def _assumed(floats: Sequence[Survey], model: InputSpec) -> ValueRange | None:
    """The usual scale that most files are on. A few bright pixels do not change it; signed values have none."""
    floats = [each for each in floats if each.peak or each.low]

    def white_of(each: Survey) -> int:
        assert each.low is not None and each.high is not None and each.peak is not None
        white = next((white for white in USUAL_WHITES if each.high < 2 * white), 0)
        if each.low < -UNDERSHOOT * min(white, each.high):
            return 0
        holds_all = next((white for white in USUAL_WHITES if each.peak <= white + ROUNDING), white)
        spread = each.high - each.low
        return holds_all if white and _suits(model, spread / holds_all, spread / white) else white

    white = typical(list(map(white_of, floats)), [each.images for each in floats]) if floats else 0
    return ValueRange(low=0, high=white, covers="floats") if white else None


def _suits(model: InputSpec, spread: float, other: float) -> bool:
    """Whether the model's images, which span about three standard deviations, span nearer `spread` than `other`."""
    return (3 * max(model.std)) ** 2 < spread * other


def merged(spans: Sequence[ValueRange | None], *, by_type: bool = False) -> ValueRange | None:
    """For a model of several sites: what holds all of their guesses, or else the first that was stated.

    `by_type` says that some site has deep files and needs no range, so that the model's must not clip those.
    """
    guesses = [span for span in spans if span and not span.stated]
    if not guesses:
        return None if by_type else next(filter(None, spans), None)
    widest = max(guesses, key=lambda span: len(COVERED[span.covers]))
    guesses += [ValueRange(low=0, high=USUAL_WHITES[-1])] * (by_type and widest.covers != "floats")
    return widest.model_copy(update={"low": min(it.low for it in guesses), "high": max(it.high for it in guesses)})


def in_words(bounds: Bounds) -> str:
    return f"{bounds[0]:g} to {bounds[1]:g}"


def range_notes(span: ValueRange | None, surveys: Mapping[str, Survey]) -> Iterator[str]:
    """How one source's values were read, by the files' names."""
    windowed = sum(
        each.windowed and not (span and span.stated and covers(span, each.kind)) for each in surveys.values()
    )
    if windowed:
        yield f"Values: each header's own window, in {counted(windowed, 'DICOM file')}. For one window, set data.range"
    covered = sum(covers(span, each.kind) and (span.stated or not each.windowed) for each in surveys.values() if span)
    if span and covered:
        how = "as stated" if span.stated else "a guess from the values. If it is wrong, set data.range"
        yield f"Values: {in_words(span.bounds)} is black to white in {counted(covered, 'file')}, {how}"
    if span and span.stated and (rest := len(surveys) - covered):
        yield f"Values: data.range is not applied to {counted(rest, '8-bit file')}, where 0 to 255 is black to white"
    faint = [name for name, each in surveys.items() if _is_faint(span, each)]
    if faint:
        yield f"Warning: {_files(faint)} very little of the range, as if on another scale. {FIX}"
    yield from clipping_warnings(span, surveys)


def _is_faint(span: ValueRange | None, file: Survey) -> bool:
    if file.high is None or file.low is None or file.low == file.high or (span and span.stated):
        return False
    low, high = span.bounds if span and covers(span, file.kind) else (0, file.white or 0)
    return file.high - low < (high - low) / FAINT or file.high - file.low < (high - low) / FLAT


def clipping_warnings(span: ValueRange | None, surveys: Mapping[str, Survey]) -> list[str]:
    if span is None:
        return []
    measured = {
        name: (it.low, it.high) for name, it in surveys.items() if it.peak is not None and covers(span, it.kind)
    }
    ends = np.array(list(measured.values()), float).reshape(-1, 2)
    low, high = min(span.low, (span.seen or span.bounds)[0]), max(span.high, (span.seen or span.bounds)[1])
    far = (ends[:, 0] < low - (high - low)) | (ends[:, 1] > high + (high - low))
    if span.stated and not span.seen:  # it may be a window, on values that go far beyond it
        far[:] = False
    outside = (ends[:, 1] <= span.low) | (ends[:, 0] >= span.high)
    far |= outside & (outside.mean() > 0.5 if len(ends) else False) & (ends[:, 0] < ends[:, 1])
    if not far.any():
        return []
    names, found = np.array(list(measured))[far].tolist(), in_words((ends[far].min(), ends[far].max()))
    return [f"Warning: {_files(names)} {found}, far beyond the range {in_words(span.bounds)}, and so clipped. {FIX}"]


def _files(names: Sequence[str]) -> str:
    return f"the values of {counted(len(names), 'file')} ({listed(names)}) span"


def unlike_training(low: float, mean: float, high: float, kind: str, model: InputSpec) -> str | None:
    """How a file's samples, with this lowest, mean and highest value, are far from all that the model saw."""
    if not model.mean or max(model.std) >= 1:  # a model that does not normalise says nothing of its data
        return None
    centre, spread = fmean(model.mean), fmean(model.std)
    if mean > max(centre + BRIGHTER * spread, BRIGHTER * centre / 2):
        return "brighter"
    if 0 < high < (centre + spread) / DARKER["bytes" if kind == "bytes" else "deep"]:
        return "darker"
    return "flatter" if kind != "bytes" and not model.range and 0 < high - low < spread / DARKER["deep"] else None


def level_warnings(moments: Mapping[str, np.ndarray], model: InputSpec | None) -> Iterator[str]:
    """`moments` are each site's [2, channels] means of x and x². They are held to the model, or else each other."""
    levels = {name: (float(x.mean()), math.sqrt(max(0, (xx - x**2).mean()))) for name, (x, xx) in moments.items()}
    if model and model.mean and max(model.std) < 1:
        against, (mean, std) = "the model's", (fmean(model.mean), fmean(model.std))
    elif levels:
        widest = max(levels, key=lambda name: levels[name][1])
        against, (mean, std) = f"those of {widest}", levels[widest]
    for name, (own_mean, own_std) in levels.items():
        if _apart(own_mean + own_std, mean + std, APART) or _apart(own_std, std, 2 * APART):
            whose, where = (f"the pixel values of {name}", f" for {name}") if name else ("the pixel values", "")
            yield (
                f"Warning: {whose} (mean {own_mean:.2g}, std {own_std:.2g}) are far from {against} (mean {mean:.2g}, "
                f"std {std:.2g}), as if on another scale. {FIX}{where}"
            )


def _apart(one: float, other: float, factor: float) -> bool:
    return max(one, other) > factor * min(one, other) > 0


def depth_warnings(spans: Mapping[str, ValueRange | None]) -> list[str]:
    """`spans` has each site's range; None where all its files are on their type's own."""
    guessed = {name: span for name, span in spans.items() if span and not span.stated and span.covers != "floats"}
    plain = [name for name, span in spans.items() if span is None]
    if not (guessed and plain):
        return []
    bounds = in_words(next(iter(guessed.values())).bounds)
    return [
        f"Warning: the files of {listed(guessed)} are on another scale than those of {listed(plain)}, and are taken "
        f"to span {bounds}. To be sure, set `range` for each site"
    ]
