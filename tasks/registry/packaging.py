"""Saving an objective as an MLflow model that loads without jepaflow, and checking that it came back the same."""

import functools
import importlib.metadata
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from jepaflow.models.embedder import exported
from jepaflow.tasks.registry.card import ModelCard, StoredModel
from jepaflow.tasks.registry.export import check_parity, live_outputs

CONTENTS = Path("artifacts") / "encoder"


def save_model(model: StoredModel, scratch: Path) -> Path:
    import mlflow.pyfunc

    card, contents, destination = model.card, scratch / CONTENTS.name, scratch / "model"
    contents.mkdir()
    model.write(contents)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in card.embeddings:
            embedder = model.embedder(name)
            program = exported(embedder, (len(embedder.channels), *card.spec.size))
            torch.export.save(program, contents / f"{name}.pt2")
        mlflow.pyfunc.save_model(
            str(destination),
            python_model=str(Path(__file__).with_name("served.py")),
            artifacts={CONTENTS.name: str(contents)},
            signature=_signature(card),
            # Stated, since inferring them takes 20 s and pins a build that PyPI does not have.
            pip_requirements=[f"{name}=={_release(name)}" for name in ("mlflow", "torch", "numpy")],
            metadata=card.model_dump(mode="json", exclude={"config", "digests"}),
        )
    return destination


def check_load_back(folder: Path, live: StoredModel, samples: torch.Tensor) -> None:
    """Both ways of loading must give the live model's outputs, for each signal and each target."""
    import mlflow.pyfunc

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        served = mlflow.pyfunc.load_model(str(folder))
    rebuilt, (first, *others) = StoredModel.read(folder / CONTENTS), live.card.embeddings
    choices: list[tuple[str, str | None]] = [(first, head.target) for head in live.heads] or [(first, None)]
    for signal, target in (*choices, *((other, None) for other in others)):
        embedder, head = live.embedder(signal), live.head(target) if target else None
        x = samples[:, [live.card.spec.channels.index(channel) for channel in embedder.channels]].numpy()
        params = ({"signal": signal} if others else {}) | ({"target": target} if target and live.heads[1:] else {})
        copies = (
            functools.partial(served.predict, params=params or None),
            functools.partial(live_outputs, rebuilt.embedder(signal), rebuilt.head(target) if target else None),
        )
        for each in copies:
            check_parity("The stored model", each, live_outputs(embedder, head, x), x)


def _signature(card: ModelCard) -> Any:
    """The outputs are those of the default signal and target."""
    from mlflow.models import ModelSignature
    from mlflow.types import ParamSchema, ParamSpec, Schema, TensorSpec

    def common(sizes: set[int]) -> int:
        return sizes.pop() if len(sizes) == 1 else -1

    floats = np.dtype(np.float32)
    channels = common({len(embedding.channels) for embedding in card.embeddings.values()})
    features = common({embedding.features for embedding in card.embeddings.values()})
    outputs = [TensorSpec(floats, (-1, features), "embeddings")]
    if card.predictions and (classes := len(card.predictions[0].classes)):
        outputs += [TensorSpec(np.dtype(str), (-1,), "label"), TensorSpec(floats, (-1, classes), "probabilities")]
    elif card.predictions:
        outputs.append(TensorSpec(floats, (-1,), "value"))
    choices = {"signal": list(card.embeddings), "target": [each.target for each in card.predictions]}
    params = [ParamSpec(name, "string", options[0]) for name, options in choices.items() if len(options) > 1]
    return ModelSignature(
        inputs=Schema([TensorSpec(floats, (-1, channels, *card.spec.size))]),
        outputs=Schema(outputs),  # type: ignore[arg-type]
        params=ParamSchema(params) if params else None,  # type: ignore[arg-type]
    )


def _release(package: str) -> str:
    return importlib.metadata.version(package).split("+")[0]
