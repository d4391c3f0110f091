"""`jepaflow suggest`."""

from collections import Counter
from pathlib import Path

from jepaflow.cli.result import Result
from jepaflow.configs.support.text import counted, listed, printable

MAX_DOUBTED_SHOWN = 10


def suggest(model: str, input: str, /, *, count: int, out: Path, labels: str | None = None, seed: int = 0) -> Result:
    """Choose which images or windows to label next. Writes a table to fill in, and a page of their pictures.

    Parameters
    ----------
    model
        A model URI, such as models:/cells@champion; hf:ID; or an exported .safetensors file.
    input
        A file or a folder.
    count
        How many to suggest.
    out
        The .csv file to write: name, label (empty) and reason. The page goes beside it, as .html.
    labels
        The labels so far, as for data.labels. Give the same file as --out, and the new rows are added to it.
    seed
        Another gives other samples.
    """
    from jepaflow.tasks.labelling import suggestions

    result = suggestions.suggest(model, input, count=count, out=out, labels=labels, seed=seed)
    rows, doubted = result["suggestions"], result["doubted"]
    lines = list(result["notes"])
    if doubted:
        lines.append(f"Labels that look wrong ({len(doubted)}; the page shows them):")
    for row in doubted[:MAX_DOUBTED_SHOWN]:
        when = f" at {row['start_seconds']:g} s" if "start_seconds" in row else ""
        lines.append(f"  {row['name']}{when}: labelled {row['label']}, looks like {row['looks_like']}")
    reasons = listed(f"{number:,} {reason}" for reason, number in Counter(row["reason"] for row in rows).most_common())
    lines.append(f"Wrote {counted(len(rows), 'row')} to fill in to {out}" + (f" ({reasons})." if rows else "."))
    lines.append(f"Their pictures are in {result['page']}.")
    return Result(result, "\n".join(map(printable, lines)))
