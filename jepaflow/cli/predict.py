"""`jepaflow predict`."""

from pathlib import Path

from jepaflow.cli.destination import check_destination
from jepaflow.cli.result import Result


def predict(model: str, input: str, /, *, out: Path, target: str | None = None) -> Result:
    """Label images or recordings with a registered model.

    Parameters
    ----------
    model
        A model URI, such as models:/digits@champion.
    input
        A file or a folder.
    out
        The .csv file to write: each sample's name, and its label and class probabilities, or its value.
    target
        Which label to predict, where the model has several; by default the gate's.
    """
    check_destination(out, input)
    from jepaflow.cli.streaming import Counter, write_csv
    from jepaflow.model import Model
    from jepaflow.tasks.data.wording import counted, printable
    from jepaflow.tasks.tracking.registry import load_model

    stored, counter = load_model(model), Counter()
    head = stored.head(target)
    write_csv(out, counter.follow(Model(stored, counter.on_file).predictions(input, target=target)), head.classes)
    data = {
        "out": str(out),
        "samples": counter.samples,
        "target": head.target,
        "classes": list(head.classes),
        "weights_hash": stored.card.weights_hash,
    }
    return Result(data, f"Wrote {counted(counter.samples, 'prediction')} of {printable(head.target)} to {out}.")
