"""What a user's own objective is built from."""

from jepaflow.models.augmentations import image_views
from jepaflow.models.batch import Batch
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.registry import build_encoder
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective, Outcome
from jepaflow.models.statistics.distributed import shared

__all__ = ["Batch", "Embedder", "InputSpec", "Objective", "Outcome", "build_encoder", "image_views", "shared"]
