"""`hf:ID` in the place of a registered model."""

from typing import Literal

from jepaflow.configs.loading import load_config
from jepaflow.models.encoders import hugging_face
from jepaflow.models.encoders.hub import HUGGING_FACE
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.images.modality import Images
from jepaflow.tasks.data.prepared import HoldoutRule
from jepaflow.tasks.evaluation.seen import NOTHING
from jepaflow.tasks.registry.card import ModelCard, StoredModel
from jepaflow.tasks.sharding.tensors import weights_hash


def load_published(uri: str, image_size: int | Literal["auto"] = "auto") -> StoredModel:
    """As a run from it would start. It has no run and no head, and is taken to have seen none of the data."""
    config = load_config("images", {"model.init": uri, "data.image_size": image_size})
    name = config.model.init.removeprefix(HUGGING_FACE)
    architecture, spec = hugging_face.describe(name, image_size)
    weights = hugging_face.pretrained_weights(name)
    model = config.model.model_copy(update={"encoder": "hf", "pooling": "published", "architecture": architecture})
    config = config.model_copy(update={"model": model})
    objective = build_objective(config, spec).eval()
    objective.embedder().encoder.load_state_dict(weights)
    card = ModelCard.of(
        objective,
        config,
        run_id="",
        spec=spec,
        holdout_rule=HoldoutRule(key=Images.origin, share=1.0),
        started_from=config.model.init,
        weights_hash=weights_hash(objective.state_dict()),
    )
    return StoredModel(card, objective, seen=NOTHING)
