"""`jepaflow embed`."""

from pathlib import Path

from jepaflow.cli.destination import check_destination
from jepaflow.cli.result import Result


def embed(model: str, input: str, /, *, out: Path, tokens: bool = False, signal: str | None = None) -> Result:
    """Embed images or recordings with a registered model.

    Parameters
    ----------
    model
        A model URI, such as models:/digits@champion.
    input
        A file or a folder.
    out
        The .npz file to write: embeddings, names and weights_hash.
    tokens
        Also write each patch's features, as `tokens`.
    signal
        For recordings: ecg, ppg or both.
    """
    check_destination(out, input)
    from jepaflow.cli.streaming import Counter, write_npz
    from jepaflow.model import Model
    from jepaflow.tasks.tracking.registry import load_model

    stored, counter = load_model(model), Counter()
    features, weights_hash = stored.embedder(signal).features, stored.card.weights_hash
    chunks = counter.follow(Model(stored, counter.on_file).chunks(input, signal=signal))
    wanted = ({key: values for key, values in chunk.items() if tokens or key != "tokens"} for chunk in chunks)
    write_npz(out, wanted, weights_hash=weights_hash)
    data = {"out": str(out), "samples": counter.samples, "features": features, "weights_hash": weights_hash}
    return Result(data, f"Wrote {counter.samples:,} embeddings of {features} features to {out}.")
