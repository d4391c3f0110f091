"""Saving an objective as an MLflow model that loads without jepaflow, and checking that it came back the same."""

import filecmp
import functools
import importlib.metadata
import shutil
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from jepaflow.configs.support.errors import IntegrityError
from jepaflow.models.embedder import exported
from jepaflow.tasks.registry.card import CARD, ModelCard, StoredModel
from jepaflow.tasks.registry.export import check_parity, live_outputs

CONTENTS = Path("artifacts") / "encoder"
SERVED = Path(__file__).with_name("served.py")


def save_model(model: StoredModel, scratch: Path, like: Path | None = None) -> Path:
    """The exported programs are copied from the model that it is `like`, if one is given."""
    import mlflow.pyfunc

    card, contents, destination = model.card, scratch / CONTENTS.name, scratch / "model"
    contents.mkdir()
    model.write(contents)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in card.embeddings:
            if like:
                shutil.copyfile(like / CONTENTS / f"{name}.pt2", contents / f"{name}.pt2")
                continue
            embedder = model.embedder(name)
            program = exported(embedder, (len(embedder.channels), *card.spec.size))
            torch.export.save(program, contents / f"{name}.pt2")
        mlflow.pyfunc.save_model(
            str(destination),
            python_model=str(SERVED),
            artifacts={CONTENTS.name: str(contents)},
            signature=_signature(card),
            pip_requirements=_requirements(),
            metadata=card.model_dump(mode="json", exclude={"config", "digests"}),
        )
    return destination


def has_programs_of(folder: Path, card: ModelCard) -> bool:
    """Whether that saved model has this one's encoder, and was checked with the same code and libraries."""
    theirs, served = ModelCard.read(folder / CONTENTS / CARD), folder / SERVED.name
    return (
        (theirs.weights_hash, theirs.spec, theirs.config.adapt) == (card.weights_hash, card.spec, card.config.adapt)
        and served.read_bytes() == SERVED.read_bytes()
        and set(_requirements()) <= set((folder / "requirements.txt").read_text().split())
    )


def check_copy(folder: Path, saved: Path) -> None:
    """For a model whose programs have been checked before, which takes longer than the rest of a fit."""
    for path in (path for path in saved.rglob("*") if path.is_file()):
        copy = folder / path.relative_to(saved)
        if not (copy.is_file() and filecmp.cmp(path, copy, shallow=False)):
            raise IntegrityError(f"The stored model's {path.name} is not the file that was sent.")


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


def _requirements() -> list[str]:
    """Stated, since inferring them takes 20 s and pins a build that PyPI does not have."""
    return [f"{name}=={importlib.metadata.version(name).split('+')[0]}" for name in ("mlflow", "torch", "numpy")]
