"""Saving an objective as an MLflow model that loads without jepaflow, and checking that it came back the same."""

import copy
import importlib.metadata
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from jepaflow.configs.errors import IntegrityError
from jepaflow.models.embedder import Embedder
from jepaflow.tasks.tracking.card import CARD, WEIGHTS, ModelCard, StoredModel

CONTENTS = Path("artifacts") / "encoder"
# Exported kernels may add in another order; a wrong weight or normalisation is off by far more.
RELATIVE_TOLERANCE = 1e-4


def save_model(model: StoredModel, scratch: Path) -> Path:
    import mlflow.pyfunc

    card, contents, destination = model.card, scratch / CONTENTS.name, scratch / "model"
    contents.mkdir()
    (contents / CARD).write_text(card.model_dump_json(indent=1), encoding="utf-8")
    save_file(model.objective.weights(), contents / WEIGHTS)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, embedder in model.objective.embedders().items():
            torch.export.save(_export(embedder, card.spec.size), contents / f"{name}.pt2")
        mlflow.pyfunc.save_model(
            str(destination),
            python_model=str(Path(__file__).with_name("served.py")),
            artifacts={CONTENTS.name: str(contents)},
            signature=_signature(card),
            # Stated, since inferring them takes 20 s and pins a build that PyPI does not have.
            pip_requirements=[f"{name}=={_release(name)}" for name in ("mlflow", "torch", "numpy")],
            metadata=card.model_dump(mode="json", exclude={"config"}),
        )
    return destination


@torch.no_grad()
def check_load_back(folder: Path, live: StoredModel, samples: torch.Tensor) -> None:
    """Both ways of loading must give the live model's embeddings, for a batch and for one sample."""
    import mlflow.pyfunc

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        served = mlflow.pyfunc.load_model(str(folder))
    rebuilt = StoredModel.read(folder / CONTENTS).objective.embedders()
    for name, embedder in live.objective.embedders().items():
        x = samples[:, [live.card.spec.channels.index(channel) for channel in embedder.channels]]
        expected = embedder(x)[0].numpy()
        params = {"signal": name} if len(rebuilt) > 1 else None
        answers = [served.predict(rows.numpy(), params)["embeddings"] for rows in (x, x[:1])]
        for answer in (*answers, rebuilt[name](x)[0].numpy()):
            gap = np.abs(answer - expected[: len(answer)]).max() / np.abs(expected).max()
            if not gap <= RELATIVE_TOLERANCE:
                raise IntegrityError(f"the stored model's {name} embeddings differ from the live one's, by {gap:.2g}.")


def _export(embedder: Embedder, size: tuple[int, ...]) -> torch.export.ExportedProgram:
    # The archive stores a tensor plainly only if it is contiguous; an example of one sample would fix the batch size.
    embedder = copy.deepcopy(embedder).requires_grad_(False)
    for tensor in embedder.parameters():
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
    example = torch.zeros(2, len(embedder.channels), *size)
    return torch.export.export(embedder, (example,), dynamic_shapes=({0: torch.export.Dim("batch")},))


def _signature(card: ModelCard) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types import ParamSchema, ParamSpec, Schema, TensorSpec

    def common(sizes: set[int]) -> int:
        return sizes.pop() if len(sizes) == 1 else -1

    channels = common({len(embedding.channels) for embedding in card.embeddings.values()})
    features = common({embedding.features for embedding in card.embeddings.values()})
    choice = ParamSchema([ParamSpec("signal", "string", next(iter(card.embeddings)))])
    return ModelSignature(
        inputs=Schema([TensorSpec(np.dtype(np.float32), (-1, channels, *card.spec.size))]),
        outputs=Schema([TensorSpec(np.dtype(np.float32), (-1, features), "embeddings")]),
        params=choice if len(card.embeddings) > 1 else None,  # type: ignore[arg-type]
    )


def _release(package: str) -> str:
    return importlib.metadata.version(package).split("+")[0]
