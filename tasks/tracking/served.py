"""The registered model's own code. MLflow copies this file into each version, so it must not import jepaflow."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel

BATCH_SIZE = 256


class ExportedEncoder(PythonModel):
    """float32 [N, channels, *size] → {"embeddings": [N, D]}. Normalisation is inside."""

    def load_context(self, context: Any) -> None:
        folder = Path(context.artifacts["encoder"])
        self.card = json.loads((folder / "card.json").read_text(encoding="utf-8"))
        self.programs = {name: torch.export.load(folder / f"{name}.pt2").module() for name in self.card["embeddings"]}

    def predict(self, context: Any, model_input: np.ndarray, params: dict[str, Any] | None = None) -> Any:
        name = (params or {}).get("signal") or next(iter(self.programs))
        if name not in self.programs:
            raise ValueError(f"signal: {name!r} is unknown. Choose from: {', '.join(self.programs)}.")
        spec, embedding = self.card["spec"], self.card["embeddings"][name]
        x = np.array(model_input, dtype=np.float32)
        if x.shape[1] == len(spec["channels"]):
            x = x[:, [spec["channels"].index(channel) for channel in embedding["channels"]]]
        if x.shape[1] != len(embedding["channels"]):
            raise ValueError(f"The input has {x.shape[1]} channels, and {name!r} takes {embedding['channels']}.")
        if spec["bounds"] and x.size and x.max() > 2 * spec["bounds"][1]:
            raise ValueError(f"The input reaches {x.max():g}, and must lie in {spec['bounds']}. Divide bytes by 255.")
        embeddings = np.empty((len(x), embedding["features"]), np.float32)
        with torch.no_grad():
            for start in range(0, len(x), BATCH_SIZE):
                rows = slice(start, start + BATCH_SIZE)
                embeddings[rows] = self.programs[name](torch.from_numpy(np.ascontiguousarray(x[rows])))[0].numpy()
        return {"embeddings": embeddings}


set_model(ExportedEncoder())
