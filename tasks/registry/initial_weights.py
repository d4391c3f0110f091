"""`model.init`: what a run takes over from the champion, another model, a weights file or Hugging Face."""

from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from jepaflow.configs.loading import load_config
from jepaflow.configs.paths import URI
from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.own_code import is_own, short_name
from jepaflow.configs.support.text import counted
from jepaflow.models.adoption import adopt
from jepaflow.models.encoders import hugging_face
from jepaflow.models.encoders.hub import HUGGING_FACE
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.prepared import HoldoutRule, PreparedData
from jepaflow.tasks.evaluation.seen import NOTHING, without_seen
from jepaflow.tasks.registry.champion import champion_version
from jepaflow.tasks.registry.frozen import DEFAULT_BACKBONE, with_backbone, with_teacher
from jepaflow.tasks.registry.to_safetensors import read_file
from jepaflow.tasks.registry.versions import load_model, pinned
from jepaflow.tasks.run.preparation import stays_at_sites
from jepaflow.tasks.training.environment import sites_device
from jepaflow.tasks.verification.champion import FILTER_KEYS

# These steer training, and stay the run's own. Every other key of `model` shapes the weights.
TRAINING_KEYS = {
    *(
        "objective",
        "init",
        "teacher",
        "sigreg_weight",
        "sigreg_directions",
        "temperature",
        "mask_ratio",
        "log_uniform_frac",
    ),
    *("target_blocks", "target_scale", "target_aspect", "context_scale", "ema", "ema_ramp", "ema_steps"),
}


class Init(Value):
    """`config` is the run's, with what the source fixes. Without a `source`, the run starts from scratch."""

    config: Config
    source: str | None = None
    spec: InputSpec | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Parent:
    """`rule` is None for weights that jepaflow did not train, which are taken to have seen none of the data."""

    weights: dict[str, Tensor]
    config: Config | None = None
    spec: InputSpec | None = None
    rule: HoldoutRule | None = None
    seen: np.ndarray | None = None


@dataclass(frozen=True)
class InitialWeights:
    """`weights` are the whole objective's. `data` holds out nothing that they were trained on."""

    data: PreparedData
    weights: dict[str, Tensor]
    seen: np.ndarray | None


def resolve_init(config: Config) -> Init:
    init, teacher = _resolve_source(config), config.model.teacher
    if (config.model.objective == "distill") != bool(teacher):
        raise InputError("model.teacher and model.objective: distill go together. Set both, or neither.")
    if not teacher:
        return init
    config = with_teacher(
        init.config, pinned(teacher) if URI.match(teacher) and not teacher.startswith(HUGGING_FACE) else teacher
    )
    note = f"Teacher: {config.model.teacher} (SHA-256 {config.model.frozen})"
    return init.model_copy(update={"config": config, "notes": (*init.notes, note)})


def _resolve_source(config: Config) -> Init:
    source, notes = config.model.init, []
    if source == "champion" and (version := champion_version(config.model_name)):
        source = f"models:/{config.model_name}/{version}"
    elif source == "champion":
        source, notes = "scratch", [f"Start: from scratch, as {config.model_name} has no champion yet"]
    if config.model.objective == "adapt" and (source == "scratch" or source.startswith(HUGGING_FACE)):
        source = DEFAULT_BACKBONE if source == "scratch" else source
        config, spec = with_backbone(config, source)
        note = f"Frozen model: {source} at {spec.size[0]} pixels (SHA-256 {config.model.frozen})"
        return Init(config=config, spec=spec, notes=(*notes, note))
    if source == "scratch":
        if config.gpu and sites_device(config).type == "cuda":
            sizes = ", ".join(f"{key}={value}" for key, value in config.gpu.items())
            config, notes = load_config(config, config.gpu), [*notes, f"Sized for a GPU: {sizes} (gpu={{}} undoes it)"]
        return Init(config=config, notes=tuple(notes))
    if source.startswith(HUGGING_FACE):
        architecture, spec = hugging_face.describe(source.removeprefix(HUGGING_FACE), config.data.image_size)
        fixed: dict[str, Any] = {"model.encoder": "hf", "model.pooling": "published"}
        model = config.model.model_copy(update={"architecture": architecture})
        return _inheriting(config.model_copy(update={"model": model}), source, spec, fixed)
    source = pinned(source) if URI.match(source) else source
    parent = _parent(source)
    if parent.config is None or parent.spec is None or parent.rule is None:
        return Init(config=config, source=source, notes=(f"Start: from {source}",))
    fixed = _fixed_by(parent.config, config)
    if parent.seen is None or stays_at_sites(config):  # only the rule tells what it was trained on
        fixed["data.holdout"] = min(config.data.holdout, parent.rule.share)
    model = config.model.model_copy(update={"architecture": parent.config.model.architecture})
    return _inheriting(config.model_copy(update={"model": model}), source, parent.spec, fixed)


def initial_weights(init: Init, data: PreparedData) -> InitialWeights:
    assert init.source
    parent, objective, notes = _parent(init.source), build_objective(init.config, data.spec), []
    try:
        whole = adopt(objective, parent.weights)
    except ValueError as error:
        raise InputError(f"model.init: {init.source} does not fit this run's encoder: {error}.") from None
    if not whole:
        notes.append("Start: only the encoder is taken over; the objective's other parts are new")
    narrowed = without_seen(data, parent.seen)
    before, after = (sum(site.holdout.count for site in each.sites) for each in (data, narrowed))
    if before and not after:
        raise InputError(
            f"model.init: {init.source} was trained on every held-out sample or on its group, so nothing is left "
            "to judge this run by. Start from scratch, or split the data as it was split."
        )
    if after < before:
        notes.append(f"Start: it was trained on {counted(before - after, 'held-out sample')}, which are not scored")
    if parent.rule and parent.rule.key != data.holdout_rule.key and (parent.seen is None or not data.readable):
        notes.append("Start: its data was split by another rule. If the two overlap, this run's scores are too high")
    return InitialWeights(with_notes(narrowed, notes), objective.weights(), parent.seen)


def with_notes(data: PreparedData, notes: list[str] | tuple[str, ...]) -> PreparedData:
    return data.model_copy(update={"notes": (*data.notes, *notes)})


def _fixed_by(parent: Config, config: Config) -> dict[str, Any]:
    fixed = {f"model.{key}": value for key, value in parent.model if key not in {*TRAINING_KEYS, "architecture"}}
    if short_name(parent.model.encoder) == short_name(config.model.encoder):  # the user's file, not a stored copy
        del fixed["model.encoder"]
    elif is_own(parent.model.encoder):  # only the user's config chooses what a run imports
        raise InputError(f"model.init: these weights are for {short_name(parent.model.encoder)}. Set model.encoder so.")
    if "adapt" in (parent.model.objective, config.model.objective):
        if parent.model.objective != config.model.objective:
            raise InputError(
                "model.init: an adapted model starts only an adapt run, and adapt starts only from one or from hf:ID. "
                "To teach a small encoder from a model, use model.objective: distill."
            )
        shaping = ("features", "directions", *(("blocks", "lora_rank") if parent.adapt.blocks else ()))
        fixed |= {f"adapt.{key}": getattr(parent.adapt, key) for key in shaping}
    else:
        fixed["model.frozen"] = None
    if parent.verification.finetuned:
        fixed["verification.finetuned"] = True
    if parent.model.objective == config.model.objective == "spectral":
        fixed["spectral.outputs"] = parent.spectral.outputs
    return fixed | {f"data.signals.{key}": getattr(parent.data.signals, key) for key in FILTER_KEYS}


def _inheriting(config: Config, source: str, spec: InputSpec, fixed: dict[str, Any]) -> Init:
    if spec.kind != config.data.kind:
        raise InputError(
            f"model.init: {source} takes {spec.kind}s, and data.kind is {config.data.kind}. Choose another."
        )
    if spec.kind == "image":
        shape = {"data.image_size": spec.size[0], "data.channels": len(spec.channels)}
        fixed |= {key: value for key, value in shape.items() if attrgetter(key)(config) != "auto"}
    changed = {key: value for key, value in fixed.items() if attrgetter(key)(config) != value}
    settings = ", ".join(f"{key}={value}" for key, value in changed.items())
    note = f"Start: from {source}, with its preprocessing" + (f" and with {settings}" if changed else "")
    return Init(config=load_config(config, changed), source=source, spec=spec, notes=(note,))


def _parent(source: str) -> Parent:
    if source.startswith(HUGGING_FACE):
        return Parent(hugging_face.pretrained_weights(source.removeprefix(HUGGING_FACE)), seen=NOTHING)
    if URI.match(source) or Path(source).is_dir():
        model = load_model(source)
        return Parent(
            model.objective.weights(), model.card.config, model.card.spec, model.card.holdout_rule, model.seen
        )
    return _from_file(Path(source))


def _from_file(path: Path) -> Parent:
    if not path.is_file():
        raise InputError(f"model.init: {path} does not exist. Give scratch, champion, a model URI, a file or hf:ID.")
    weights, export = read_file(path)
    if export is None:
        return Parent(weights, seen=NOTHING)
    return Parent(weights, export.config, export.spec, export.holdout_rule)
