"""From a check's options to its pairs. Whatever is wrong with the options is raised here."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from jepaflow.configs.loading import WORKLOADS, load_workload, parse_overrides
from jepaflow.configs.schema import Config
from jepaflow.configs.search_space import point_overrides, read_search_space
from jepaflow.configs.section import Section
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.names import suggestion
from jepaflow.configs.support.own_code import files_needed
from jepaflow.tasks.experiments.check.matrix import Pair
from jepaflow.tasks.training.optimizers.base import OPTIMIZERS, is_submission

DEFAULT_WORKLOAD = "lejepa"
SEARCH_SPACE = "tuning_search_space.json"
MAX_STEPS, MAX_BATCH_SIZE, MAX_OPTIMIZERS = 1000, 16_384, 200


class Options(Section):
    submission: tuple[str, ...] = ()
    workload: tuple[str, ...] = ()
    all: bool = False
    search_space: str | None = None
    steps: int = 1
    data: tuple[str, ...] = ()
    batch_size: int | None = None
    identical: bool = False
    set: tuple[str, ...] = ()


def plan(options: Options) -> list[Pair]:
    if not 1 <= options.steps <= MAX_STEPS:
        raise InputError(f"--steps: {options.steps} is out of range. Give 1 to {MAX_STEPS}; for more, use a sweep.")
    if options.batch_size is not None and not 2 <= options.batch_size <= MAX_BATCH_SIZE:
        raise InputError(f"--batch-size: {options.batch_size} is out of range. Give 2 to {MAX_BATCH_SIZE}.")
    workloads = _labelled([*(WORKLOADS if options.all else ()), *options.workload] or [DEFAULT_WORKLOAD])
    given = [optimizer for name in options.submission for optimizer in _optimizers(name)]
    if len(given) > MAX_OPTIMIZERS:
        raise InputError(f"--submission: that is {len(given):,} files. Check at most {MAX_OPTIMIZERS} at a time.")
    own = [load_workload(name, options.set).train.optimizer for name in workloads.values()]
    optimizers = _labelled(
        given or ([*OPTIMIZERS] if options.all else [each for name in own for each in _optimizers(name)])
    )
    return [
        Pair(
            workload=workload,
            optimizer=optimizer,
            config=_config(workloads[workload], optimizers[optimizer], options),
            steps=options.steps,
            batch_size=options.batch_size,
            identical=options.identical,
        )
        for workload in workloads
        for optimizer in optimizers
    ]


def _config(workload: str, optimizer: str, options: Options) -> Config:
    """The search space is the one given, or else the one that lies beside a submission."""
    beside = Path(optimizer).with_name(SEARCH_SPACE)
    found = beside if is_submission(optimizer) and beside.is_file() else None
    space = Path(options.search_space) if options.search_space else found
    point = point_overrides(read_search_space(space).points(1)[0], optimizer) if space else {}
    data = [("data.source", options.data)] if options.data else []
    return load_workload(
        workload, [*point.items(), *parse_overrides(options.set), *data, ("train.optimizer", optimizer)]
    )


def _optimizers(name: str) -> list[str]:
    """A built-in, a file, or a folder's submissions: each `submission.py` below it, and its own files but helpers."""
    if name in OPTIMIZERS:
        return [name]
    path = Path(os.path.abspath(os.path.expanduser(name)))  # noqa: PTH100, PTH111 (these take any text)
    if os.path.isdir(path):  # noqa: PTH112
        files = [file for file in path.glob("*.py") if not file.name.startswith(("_", "."))]
        helpers = {other for file in files for other in files_needed(path, file.stem).values() if other != file}
        below = (file for file in path.glob("*/**/submission.py") if "/." not in f"/{file.relative_to(path)}")
        found = [path / "submission.py"] if path / "submission.py" in files else set(files) - helpers
        if submissions := sorted({*found, *below}):
            return [str(file) for file in submissions]
        raise InputError(f"--submission: {name} holds no .py file, and no submission.py lies below it.")
    if not is_submission(name):
        raise InputError(f"--submission: {name!r} is no .py file, folder or optimizer. {suggestion(name, OPTIMIZERS)}")
    if not os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"--submission: there is no file {name}.")
    return [str(path)]


def _labelled(names: Sequence[str]) -> Mapping[str, str]:
    """Each name once, under a short label where that is its alone. A `submission.py` goes by its folder."""
    paths = {name: Path(name) for name in names}
    short = {name: path.parent.name if path.name == "submission.py" else path.name for name, path in paths.items()}
    uses = Counter(short.values())
    return {label if uses[label] == 1 else name: name for name, label in short.items()}
