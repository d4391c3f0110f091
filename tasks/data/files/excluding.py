"""`data.exclude`, and the masks beside images that it is mostly for."""

import fnmatch
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from jepaflow.configs.support.text import counted, listed
from jepaflow.tasks.data.files.listing import File, as_text

MASK_WORD = r"(?:masks?|seg|segs|segmentations?|gt|ground[-_ ]?truth|labels?|annotations?)"
MASK_SUFFIX = re.compile(rf"(?P<image>.+?)(?P<mark>[-_. ]{MASK_WORD})(?P<rest>[-_ ]?\d+|[-_ ][a-z]+)?", re.IGNORECASE)
MASK_PREFIX = re.compile(rf"(?P<mark>{MASK_WORD}[-_. ])(?P<image>.+)", re.IGNORECASE)
MASK_FOLDER = re.compile(
    rf"((?!(no|non|not|with|without)[-_ ])[^/]+[-_ ])?{MASK_WORD}(tr|ts|class|object)?", re.IGNORECASE
)
# What a mask's image may have in the place of that word: `a_image.png`, BraTS's `a_t1.nii`, nnU-Net's `a_0000.nii`.
IMAGE_SUFFIX = re.compile(r"[-_. ](image|img|sat|ct|t[12]\w*|flair|000\d)$", re.IGNORECASE)


def without_excluded(files: list[File], patterns: Sequence[str]) -> list[File]:
    """A pattern fits the name of a file or folder, or any run of those in its path, in either case."""
    if not patterns:
        return files
    plain = (
        as_text(pattern).replace("\\", "/").removeprefix("./").removeprefix("**/").strip("/") for pattern in patterns
    )
    forms = (form for pattern in plain for form in (f"*/{pattern}", f"*/{pattern}/*"))
    excluded = re.compile("|".join(map(fnmatch.translate, forms)), re.IGNORECASE)
    return [file for file in files if not excluded.match(f"/{file.name}")]


def mask_warnings(files: Sequence[File]) -> list[str]:
    """Of the files that are called like masks, those whose image is there too."""
    marked = {file.name: marks for file in files if (marks := list(_marks(file)))}
    if not marked:
        return []
    others = [file for file in files if file.name not in marked]
    # Beside `no_mask/` and `unmasked/`, a folder `mask/` is a class.
    stems = {_stem(file.name) for file in others if not any("mask" in folder.lower() for folder in file.folders)}
    stems |= {IMAGE_SUFFIX.sub("", stem) for stem in stems}
    found = {name: pattern for name, marks in marked.items() for image, pattern in marks if image in stems}
    if not found:
        return []
    patterns = ", ".join(f'"{pattern}"' for pattern, _ in Counter(found.values()).most_common(4))
    return [
        f"Warning: {counted(len(found), 'file')} may be masks of the images beside them ({listed(found, 3)}), and "
        f"would be read as images. To leave them out, set data.exclude: [{listed([patterns])}]"
    ]


def _marks(file: File) -> Iterator[tuple[str, str]]:
    """The stem that its image would have, and the pattern that would exclude it."""
    stem = _stem(file.name)
    yield from ((stem, folder) for folder in file.folders if MASK_FOLDER.fullmatch(folder))
    if found := MASK_PREFIX.fullmatch(stem):
        yield found["image"], f"{found['mark']}*"
    if found := MASK_SUFFIX.fullmatch(stem):
        yield found["image"], f"*{found['mark']}{'*' if found['rest'] else '.*'}"


def _stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name).removesuffix(".gz"))[0]
