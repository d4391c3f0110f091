"""The frozen model of a run: the published backbone that `adapt` stands on, or the teacher of `distill`."""

import contextlib
import statistics

from jepaflow.configs.loading import load_config
from jepaflow.configs.schema import Config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.encoders import hugging_face
from jepaflow.models.encoders.hub import HUGGING_FACE
from jepaflow.models.frozen.backbone import store_backbone
from jepaflow.models.frozen.store import FrozenDescription, store_frozen
from jepaflow.models.inputs import STRETCH, InputSpec
from jepaflow.tasks.data.cache.dataset import FORMAT
from jepaflow.tasks.data.files.sources import paths_of, survey_source
from jepaflow.tasks.data.modality import modality_of
from jepaflow.tasks.registry.versions import load_model
from jepaflow.tasks.run.preparation import stays_at_sites
from jepaflow.tasks.training.device import choose_device

DEFAULT_BACKBONE = "hf:facebook/dinov2-small"
# At half its published side a model takes a quarter of the time, and adapts about as well.
CPU_SIDE_SHARE = 0.5
# Enlarging an image further than this costs time and shows nothing more.
MAX_ENLARGEMENT = 3
# A convnet has no patches; its last maps are 16 or 32 times smaller than its input.
CONVNET_PATCH, MIN_PATCHES = 16, 4


def with_backbone(config: Config, source: str) -> tuple[Config, InputSpec]:
    """Stores the published model. Its images keep their borders, which the publisher's centre crop would cut."""
    name = source.removeprefix(HUGGING_FACE)
    architecture, spec = hugging_face.describe(name, config.data.image_size)
    side = spec.size[0]
    if config.data.image_size == "auto":
        side = _suited_side(config, side, architecture.get("patch_size"))
    resize = (spec.resize or STRETCH).model_copy(update={"crop_pct": 1.0})
    spec = spec.model_copy(update={"size": (side, side), "resize": resize})
    digest = store_backbone(architecture, spec, hugging_face.pretrained_weights(name))
    model = config.model.model_copy(update={"encoder": "hf", "architecture": architecture, "frozen": digest})
    return config.model_copy(update={"model": model}), spec


def with_teacher(config: Config, source: str) -> Config:
    teacher = load_model(source)
    card, features = teacher.card, teacher.objective.embedder().features
    if card.spec.kind != "image":
        raise InputError(f"model.teacher: {source} takes {card.spec.kind}s, and distill learns from images.")
    model = card.config.model.model_copy(update={"init": "scratch", "teacher": None})
    if card.objective == "distill":  # its own teacher is of no use here
        model = model.model_copy(update={"frozen": None})
    network = Config(model=model, adapt=card.config.adapt, spectral=card.config.spectral)
    description = FrozenDescription(config=network, spec=card.spec, features=features)
    digest, projector = store_frozen(description, teacher.objective.weights()), (config.model.projector[0], features)
    changes = {"teacher": source, "frozen": digest, "projector": projector}
    if card.config.verification.finetuned:  # a student learns the labels that its teacher was trained on
        share = min(config.data.holdout, card.holdout_rule.share)
        config = load_config(config, {"verification.finetuned": True, "data.holdout": share})
    return config.model_copy(update={"model": config.model.model_copy(update=changes)})


def _suited_side(config: Config, published: int, patch: object) -> int:
    step = patch if isinstance(patch, int) and patch > 4 else CONVNET_PATCH
    on_gpu = config.runner.kind == "local" and choose_device(config.train.device).type != "cpu"
    side = min(
        published if on_gpu else CPU_SIDE_SHARE * published, MAX_ENLARGEMENT * (_image_side(config) or published)
    )
    return min(published, step * max(MIN_PATCHES, round(side / step)))


def _image_side(config: Config) -> float | None:
    """The typical longer side of the files, where they can be seen from here."""
    if stays_at_sites(config):
        return None
    modality, cache, sides = modality_of("image", config.data), Workspace.current().cache / f"v{FORMAT}", []
    for source in filter(paths_of, (config.data, *config.federation.named.values())):
        with contextlib.suppress(InputError):  # preparing the data says what is wrong
            files = survey_source(config.data.at(source), modality, cache).files
            sides += [min(file.header[1], config.data.tile or file.header[1]) for file in files if file.header[0]]
    return statistics.median(sides) if sides else None
