"""`jepaflow export`."""

from pathlib import Path

from jepaflow.cli.result import Result, check_destination
from jepaflow.configs.support.errors import InputError

FORMATS = {".onnx": "jepaflow.tasks.registry.to_onnx", ".safetensors": "jepaflow.tasks.registry.to_safetensors"}


def export(model: str, /, *, out: Path, signal: str | None = None, target: str | None = None) -> Result:
    """Write a registered model as ONNX or safetensors, and check the file against the live model.

    Parameters
    ----------
    model
        A model URI, such as models:/digits@champion, or hf:ID.
    out
        The file to write. Its ending, .onnx or .safetensors, chooses the format.
    signal
        For recordings: one group of channels, such as ppg, which is exported without a head.
    target
        Which label's head to include, where the model has several; by default the gate's.
    """
    check_destination(out)
    if out.suffix.lower() not in FORMATS:
        raise InputError(f"--out {out}: must end in {' or '.join(FORMATS)}.")
    import importlib

    from jepaflow.tasks.registry.export import export_model
    from jepaflow.tasks.registry.versions import load_model

    writer = importlib.import_module(FORMATS[out.suffix.lower()])
    stored = load_model(model)
    outputs, gap = export_model(stored, signal, target, writer.encode, writer.decode, out)
    data = {"out": str(out), "outputs": outputs, "difference": gap, "weights_hash": stored.card.weights_hash}
    return Result(data, f"Wrote {out}. Its outputs ({', '.join(outputs)}) are the live model's to within {gap:.1g}.")
