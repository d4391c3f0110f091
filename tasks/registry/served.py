"""The registered model's own code. MLflow copies this file into each version, so it must not import jepaflow."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel

BATCH_SIZE = 256
bad_request = MlflowException.invalid_parameter_value


class ExportedEncoder(PythonModel):
    """float32 [N, channels, *size] → `embeddings` and, with a head, `label` and `probabilities`, or `value`."""

    def load_context(self, context: Any) -> None:
        self.folder = Path(context.artifacts["encoder"])
        self.card = json.loads((self.folder / "card.json").read_text(encoding="utf-8"))
        self.programs = {
            name: torch.export.load(self.folder / f"{name}.pt2").module() for name in self.card["embeddings"]
        }
        self.targets = [each["target"] for each in self.card["predictions"]]
        self.heads = dict(np.load(self.folder / "heads.npz")) if self.targets else {}

    def predict(self, context: Any, model_input: np.ndarray, params: dict[str, Any] | None = None) -> Any:
        signals = list(self.programs)
        signal = self._chosen(params, "signal", signals)
        embeddings = self._embed(signals[signal], np.array(model_input, dtype=np.float32))
        if signal > 0 or not self.targets:  # the heads were fitted on the first embedding
            return {"embeddings": embeddings}
        place = self._chosen(params, "target", self.targets)
        scores = embeddings @ self.heads[f"{place}.weight"].T + self.heads[f"{place}.bias"]
        if not (classes := self.card["predictions"][place]["classes"]):
            return {"embeddings": embeddings, "value": scores[:, 0].astype(np.float32)}
        probabilities = torch.from_numpy(scores).softmax(1).float().numpy()
        return {"embeddings": embeddings, "label": np.array(classes)[scores.argmax(1)], "probabilities": probabilities}

    def _chosen(self, params: dict[str, Any] | None, key: str, options: list[str]) -> int:
        name = (params or {}).get(key) or options[0]
        if name not in options:
            raise bad_request(f"{key}: {name!r} is unknown. Choose from: {', '.join(options)}.")
        return options.index(name)

    def _embed(self, name: str, x: np.ndarray) -> np.ndarray:
        spec, embedding = self.card["spec"], self.card["embeddings"][name]
        if x.shape[1] == len(spec["channels"]):
            x = x[:, [spec["channels"].index(channel) for channel in embedding["channels"]]]
        if x.shape[1] != len(embedding["channels"]):
            raise bad_request(f"The input has {x.shape[1]} channels, and {name!r} takes {embedding['channels']}.")
        if not np.isfinite(x).all():
            raise bad_request("The input holds NaN or infinite values.")
        if spec["bounds"] and x.size and x.max() > 2 * spec["bounds"][1]:
            raise bad_request(f"The input reaches {x.max():g}, and must lie in {spec['bounds']}. Divide bytes by 255.")
        embeddings = np.empty((len(x), embedding["features"]), np.float32)
        with torch.no_grad():
            for start in range(0, len(x), BATCH_SIZE):
                rows = slice(start, start + BATCH_SIZE)
                embeddings[rows] = self.programs[name](torch.from_numpy(np.ascontiguousarray(x[rows])))[0].numpy()
        return embeddings


set_model(ExportedEncoder())
