"""`jepaflow embed`."""

from pathlib import Path

from jepaflow.cli.result import Result
from jepaflow.configs.errors import InputError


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
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"--out {out}: must be a file in a folder that exists.")
    if out.resolve() == Path(input).resolve():
        raise InputError(f"--out {out}: is the input, which would be lost. Choose another file.")
    import numpy as np

    from jepaflow.configs.files import replacing
    from jepaflow.model import load

    encoder = load(model)
    chunks = [
        {key: values for key, values in chunk.items() if tokens or key != "tokens"}
        for chunk in encoder.chunks(input, signal)
    ]
    columns = {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]}
    with replacing(out) as file:
        np.savez(file, allow_pickle=False, weights_hash=encoder.weights_hash, **columns)
    count, features = columns["embeddings"].shape
    data = {"out": str(out), "samples": count, "features": features, "weights_hash": encoder.weights_hash}
    return Result(data, f"Wrote {count:,} embeddings of {features} features to {out}.")
