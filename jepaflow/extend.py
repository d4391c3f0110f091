"""What a user's own objective is built from."""

from jepaflow.models.batch import Batch
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.registry import build_encoder
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective, Outcome
from jepaflow.models.statistics.distributed import shared
from jepaflow.models.views import image_views

__all__ = ["Batch", "Embedder", "InputSpec", "Objective", "Outcome", "build_encoder", "image_views", "shared"]
