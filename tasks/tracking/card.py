"""What a registered model says about itself, and loading its objective back."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load

from jepaflow.configs.errors import IntegrityError
from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.prepared import HoldoutRule
from jepaflow.tasks.sharding.hashing import weights_hash

CARD = "card.json"
WEIGHTS = "objective.safetensors"


class Embedding(Value):
    channels: tuple[str, ...]
    features: int


class ModelCard(Value):
    format: int = 1
    run_id: str
    objective: str
    encoder: str
    pooling: str
    embeddings: dict[str, Embedding]
    spec: InputSpec
    holdout_rule: HoldoutRule
    weights_hash: str
    journal_head: str
    config: Config


@dataclass(frozen=True)
class StoredModel:
    card: ModelCard
    objective: Objective

    @classmethod
    def read(cls, folder: Path) -> "StoredModel":
        card = ModelCard.read(folder / CARD)
        try:
            weights = load((folder / WEIGHTS).read_bytes())
        except SafetensorError:
            weights = {}
        if weights_hash(weights) != card.weights_hash:
            raise IntegrityError(f"{WEIGHTS} of run {card.run_id}'s model does not match its hash: it was altered.")
        objective = build_objective(card.config, card.spec)
        objective.load_state_dict(weights)
        return cls(card, objective.eval())
