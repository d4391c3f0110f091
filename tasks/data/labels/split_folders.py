"""Folders like `train` and `test_set`, which are not classes; and the vehicle `train`, which is."""

import re
from collections import defaultdict
from collections.abc import Collection

SPLIT_NAME = re.compile(
    r"(?P<before>.*[-_ ])?(?P<word>train|test|val|dev|eval)(ing|id|idation)?([-_ ]?(set|data|images|split|\d+))?"
)
Folders = tuple[str, ...]


def split_word(folder: str) -> str | None:
    found = SPLIT_NAME.fullmatch(folder.casefold())
    return found["word"] if found else None


def without_splits(paths: Collection[Folders]) -> dict[Folders, Folders]:
    within: dict[Folders, set[str]] = defaultdict(set)
    for path in paths:
        for depth, folder in enumerate(path):
            within[path[:depth]].add(folder)
    words = {above: set(map(split_word, folders)) for above, folders in within.items()}

    def is_split(path: Folders) -> bool:
        found, beside = SPLIT_NAME.fullmatch(path[-1].casefold()), words[path[:-1]]
        if not found:
            return False
        if len(beside - {None}) > 1 or len(within[path[:-1]]) == 1:
            return True
        return not found["before"] and (found["word"] != "train" or path in within)  # alone among classes

    return {path: tuple(name for end, name in enumerate(path, 1) if not is_split(path[:end])) for path in paths}
