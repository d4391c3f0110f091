"""What is settled for a body of image files as a whole: its value range, the order of its slices, and warnings."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from jepaflow.configs.support.text import counted, listed
from jepaflow.models.inputs import InputSpec, ValueRange
from jepaflow.tasks.data.files.excluding import mask_warnings
from jepaflow.tasks.data.files.listing import File
from jepaflow.tasks.data.images import ranges
from jepaflow.tasks.data.images.ranges import Bounds
from jepaflow.tasks.data.images.survey import Survey
from jepaflow.tasks.data.modality import Layout


def ranges_of_sites(
    stated: Bounds | None,
    sites: Mapping[str, tuple[Bounds | None, Sequence[Survey]]],
    model: InputSpec | None,
    *,
    training: bool,
) -> tuple[ValueRange | None, dict[str, ValueRange | None]]:
    """The range for the model, and each site's. Sites without one of their own share the run's, or one guess."""
    pooled = [each for own, surveys in sites.values() if not own for each in surveys]
    shared = ranges.choose_range(stated, pooled, model, training=training)
    spans = {
        name: ranges.choose_range(own, surveys, model, training=training) if own else shared
        for name, (own, surveys) in sites.items()
    }
    used = {
        name: span if any(ranges.covers(span, each.kind) for each in sites[name][1]) else None
        for name, span in spans.items()
    }
    return shared or ranges.merged(
        list(used.values()), by_type=any(each.kind == "deep" and not each.windowed for each in pooled)
    ), used


def in_spatial_order(surveys: Mapping[File, Survey]) -> dict[File, str]:
    """Each file with the name of its whole. A series stands where its first file would, and is called after its
    folder if it has that to itself, and otherwise after that file: its UID is an identifier."""
    wholes: dict[object, list[File]] = {}
    for file, found in surveys.items():
        wholes.setdefault(found.place[0] if found.place else file, []).append(file)
    folders = {key: {file.name.rpartition("/")[0] for file in files} for key, files in wholes.items()}
    within = Counter(folder for key, each in folders.items() for folder in each if surveys[wholes[key][0]].images)
    ordered: dict[File, str] = {}
    for key, files in wholes.items():
        folder = min(folders[key])
        own_folder = folder and len(files) > 1 and len(folders[key]) == within[folder] == 1
        in_space = sorted(files, key=lambda file: surveys[file].place or ())
        ordered |= dict.fromkeys(in_space, folder if own_folder else files[0].name)
    return ordered


class InputCheck:
    """How a stored model reads some image files, and warnings about those that do not suit it."""

    def __init__(self, surveys: Mapping[File, Survey], layout: Layout, stated: Bounds | None) -> None:
        self._surveys, self._layout, self._model = surveys, layout, layout.spec
        self._levels: dict[File, tuple[float, float, float]] = {}
        choose = partial(ranges.choose_range, stated, model=layout.spec, training=False)
        medical = [each for each in surveys.values() if each.medical]
        if stated or layout.spec.range:
            self._spans = dict.fromkeys(surveys, choose(list(surveys.values())))
        else:  # no file's result then depends on which others come with it, but for scans, which have no usual scale
            scans = choose(medical)
            self._spans = {file: scans if each.medical else choose([each]) for file, each in surveys.items()}

    def layout(self, file: File) -> Layout:
        span = self._spans.get(file)
        return self._layout if span == self._model.range else ranges.with_range(self._layout, span, own=False)

    def add(self, file: File, x: np.ndarray) -> None:
        """Keeps the lowest and highest value of a file's samples, and the mean of its darkest part."""
        if file in self._surveys:
            low, mean, high = self._levels.get(file, (1, 1, 0))
            self._levels[file] = min(low, float(x.min())), min(mean, float(x.mean())), max(high, float(x.max()))

    def warnings(self) -> Iterator[str]:
        far = defaultdict(list)
        for file, (low, mean, high) in self._levels.items():
            kind = "bytes" if self._surveys[file].windowed else self._surveys[file].kind
            far[ranges.unlike_training(low, mean, high, kind, self._model)].append(file.name)
        for how in filter(None, far):
            yield (
                f"Warning: {counted(len(far[how]), 'input')} far {how} than what the model saw, as if on another scale "
                f"({listed(far[how], 10)}). {ranges.FIX}"
            )
        by_span: dict[ValueRange | None, dict[str, Survey]] = defaultdict(dict)
        for file, each in self._surveys.items():
            by_span[self._spans[file]][file.name] = each
        guesses = {span: files for span, files in by_span.items() if span and not span.stated and not self._model.range}
        if len(guesses) > 1 or any(span.covers == "deep" for span in guesses):
            found = "; ".join(
                f"{ranges.in_words(span.bounds)} for {listed(files, 3)}" for span, files in guesses.items()
            )
            yield f"Warning: the model has no value range, so it is guessed: {found}. {ranges.FIX}"
        for span, files in by_span.items():
            yield from ranges.clipping_warnings(span, files)
        yield from mask_warnings(list(self._surveys))
