"""What a registered model and an exported file say about themselves, and a registered model's own files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, ValidationError, computed_field
from safetensors import SafetensorError
from safetensors.torch import load, save_file

from jepaflow.configs.data import DataConfig
from jepaflow.configs.evaluation import VerificationConfig
from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.configs.signals import SignalsConfig
from jepaflow.configs.support.errors import InputError, IntegrityError
from jepaflow.configs.support.names import suggestion
from jepaflow.configs.support.own_code import short_name, store_code, with_stored_code
from jepaflow.models.embedder import Embedder
from jepaflow.models.encoders.hub import Provenance, provenance_of
from jepaflow.models.frozen.store import add_frozen, frozen_bytes
from jepaflow.models.inputs import InputSpec
from jepaflow.models.objectives.base import Objective
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.cache.hashing import digest_of
from jepaflow.tasks.data.prepared import HoldoutRule
from jepaflow.tasks.evaluation.head import Head
from jepaflow.tasks.evaluation.head_scores import HeadScore
from jepaflow.tasks.evaluation.multi_label import MultiLabel
from jepaflow.tasks.evaluation.novelty import NoveltyDetector
from jepaflow.tasks.evaluation.protocol import MIN_LABELS
from jepaflow.tasks.sharding.tensors import weights_hash
from jepaflow.tasks.verification.champion import with_filters

CARD = "card.json"
WEIGHTS = "objective.safetensors"
HEADS = "heads.npz"
SEEN = "seen.npy"
LABELLED = "labelled.npy"
DETECTOR = "novelty.safetensors"
HASHED = (HEADS, SEEN, LABELLED, DETECTOR)
CODE = "code"
FROZEN = "frozen.safetensors"


class Embedding(Value):
    channels: tuple[str, ...]
    features: int


class Prediction(Value):
    """Without `classes`, the target is a number. A yes/no label has a `threshold`, and its cross-validated `auroc`."""

    target: str
    classes: tuple[str, ...]
    threshold: float | None = Field(None, gt=0, lt=1, exclude_if=lambda value: value is None)
    auroc: float | None = Field(None, exclude_if=lambda value: value is None)

    @classmethod
    def of(cls, head: Head, score: HeadScore) -> "Prediction":
        auroc = score.value if score.threshold and score.metric == "auroc" else None
        return cls(target=head.target, classes=head.classes, threshold=score.threshold, auroc=auroc)


class ModelCard(Value):
    """`predictions` are made from the first of `embeddings`. `digests` are the SHA-256 of the files in `HASHED`."""

    format: int = 1
    run_id: str
    objective: str
    encoder: str
    pooling: str
    embeddings: dict[str, Embedding]
    predictions: tuple[Prediction, ...] = ()
    spec: InputSpec
    holdout_rule: HoldoutRule
    started_from: str | None = None
    weights_hash: str
    journal_head: str
    digests: dict[str, str] = {}
    config: Config

    @computed_field  # type: ignore[prop-decorator]
    @property
    def published(self) -> Provenance | None:
        """The published model that it is, or that it descends from."""
        return provenance_of(self.config.model.architecture)

    @classmethod
    def of(cls, objective: Objective, config: Config, *, journal_head: str = "", **known: Any) -> "ModelCard":
        """`known` are the fields that neither the objective nor its config tells."""
        return cls(
            objective=short_name(config.model.objective),
            encoder=short_name(config.model.encoder),
            pooling=objective.embedder().pooling,
            embeddings={
                name: Embedding(channels=embedder.channels, features=embedder.features)
                for name, embedder in objective.embedders().items()
            },
            journal_head=journal_head,
            config=config,
            **known,
        )


@dataclass(frozen=True)
class StoredModel:
    """`seen` holds the keys of the samples that it and its ancestors were trained on, where they are known.

    `labelled` holds those of the samples that its heads were fitted on. A model of release 0.1.0 has no `detector`.
    """

    card: ModelCard
    objective: Objective
    heads: tuple[Head, ...] = ()
    seen: np.ndarray | None = None
    labelled: np.ndarray | None = None
    detector: NoveltyDetector | None = None

    def write(self, folder: Path) -> None:
        save_file(self.objective.weights(), folder / WEIGHTS)
        store_code(self.card.config, folder / CODE)
        if self.card.objective == "adapt":
            (folder / FROZEN).write_bytes(frozen_bytes(str(self.card.config.model.frozen)))
        if self.heads:
            parts = [(place, part) for place in range(len(self.heads)) for part in ("weight", "bias")]
            np.savez(folder / HEADS, **{f"{place}.{part}": getattr(self.heads[place], part) for place, part in parts})
        for name, keys in ((SEEN, self.seen), (LABELLED, self.labelled)):
            if keys is not None:
                np.save(folder / name, keys)
        if self.detector:
            save_file(self.detector.tensors(), folder / DETECTOR)
        digests = {name: digest_of(folder / name) for name in HASHED if (folder / name).exists()}
        card = self.card.model_copy(update={"digests": digests})
        (folder / CARD).write_text(card.model_dump_json(indent=1), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "StoredModel":
        card = ModelCard.read(folder / CARD)
        try:
            weights = load((folder / WEIGHTS).read_bytes())
        except (SafetensorError, FileNotFoundError):
            weights = {}
        found = {name: (folder / name).is_file() and digest_of(folder / name) for name in HASHED}
        intact = {WEIGHTS: weights_hash(weights) == card.weights_hash}
        for name, good in (intact | {name: found[name] == card.digests.get(name, False) for name in found}).items():
            if not good:
                raise IntegrityError(f"{name} of run {card.run_id}'s model does not match its hash: it was altered.")
        card = card.model_copy(update={"config": with_stored_code(card.config, folder / CODE)})
        if (folder / FROZEN).is_file():
            add_frozen((folder / FROZEN).read_bytes(), card.config.model.frozen)
        objective = build_objective(card.config, card.spec)
        objective.load_state_dict(weights)
        arrays = dict(np.load(folder / HEADS)) if card.predictions else {}
        heads = tuple(
            Head(each.target, each.classes, arrays[f"{place}.weight"], arrays[f"{place}.bias"])
            for place, each in enumerate(card.predictions)
        )
        seen, labelled = (np.load(folder / name) if found[name] else None for name in (SEEN, LABELLED))
        detector = NoveltyDetector.from_tensors(load((folder / DETECTOR).read_bytes())) if found[DETECTOR] else None
        return cls(card, objective.eval(), heads, seen, labelled, detector)

    def embedder(self, signal: str | None) -> Embedder:
        embedders = self.objective.embedders()
        if signal is not None and signal not in embedders:
            raise InputError(f"--signal: this model does not embed {signal!r}. {suggestion(signal, embedders)}")
        embedder = embedders[signal] if signal else self.objective.embedder()
        embedder.encoder.include_frozen()
        return embedder

    def head(self, target: str | None) -> Head:
        heads = {head.target: head for head in self.heads}
        if not heads and not self.card.run_id:
            raise published_has_no_head(self.card.started_from or "This model")
        if not heads:
            raise InputError(
                f"The model of run {self.card.run_id} only embeds: its data had fewer than {MIN_LABELS} labels. "
                "Train with data.labels set, and the model will predict them."
            )
        if target is not None and target not in heads:
            raise InputError(f"--target: this model does not predict {target!r}. {suggestion(target, heads)}")
        return self.heads[0] if target is None else heads[target]

    def findings(self, target: str | None) -> list[Prediction]:
        """All the yes/no labels, if there are several and `target` stands for them. None does if one of them gates."""
        found = [each for each in self.card.predictions if each.threshold]
        if target is None:
            return found if found[1:] and self.card.predictions[0].threshold else []
        return found if found[1:] and target == MultiLabel.target and target not in self.targets else []

    def predictor(self, target: str | None) -> Head | MultiLabel:
        if not (findings := self.findings(target)):
            return self.head(target)
        return MultiLabel([self.head(each.target) for each in findings], [each.threshold or 0 for each in findings])

    @property
    def targets(self) -> dict[str, tuple[str, ...]]:
        return {head.target: head.classes for head in self.heads}


def published_has_no_head(uri: str) -> InputError:
    return InputError(
        f"{uri} only embeds: a published model has no head for your labels. "
        f"Train with --set model.init={uri} on labelled data, and predict with the model that the run registers."
    )


METADATA_KEY = "jepaflow"


class ExportMetadata(Value):
    """The file takes `channels` of `spec`. `config` is the network's part alone: no path, site or address.

    `prediction` describes the head. A multi-label model's safetensors file also has heads for the `others`.
    """

    format: int = 1
    run_id: str
    weights_hash: str
    spec: InputSpec
    channels: tuple[str, ...]
    prediction: Prediction | None
    others: tuple[Prediction, ...] = ()
    holdout_rule: HoldoutRule
    config: Config

    @classmethod
    def of(cls, card: ModelCard, channels: tuple[str, ...], prediction: Prediction | None) -> "ExportMetadata":
        full = card.config
        names = {key: short_name(getattr(full.model, key)) for key in ("objective", "encoder")}
        signals = full.data.signals  # with groups of channels, their names are needed to read any file
        config = Config(
            data=DataConfig(
                kind=full.data.kind, signals=signals if signals.channels else with_filters(SignalsConfig(), signals)
            ),
            model=full.model.model_copy(update={"init": "scratch", "teacher": None, "frozen": None, **names}),
            adapt=full.adapt.model_copy(update={"blocks": 0}),  # their changes are merged
            spectral=full.spectral,
            verification=VerificationConfig(finetuned=full.verification.finetuned),
        )
        known = card.model_dump(include={"run_id", "weights_hash", "spec", "holdout_rule"})
        return cls(**known, channels=channels, prediction=prediction, config=config)

    @classmethod
    def parse(cls, text: str, path: Path) -> "ExportMetadata":
        try:
            metadata = cls.model_validate_json(text)
        except ValidationError:
            metadata = None
        if metadata is None or metadata.format > cls.model_fields["format"].default:
            raise InputError(f"{path}: its metadata is damaged, or from a later jepaflow. Export it again, or upgrade.")
        return metadata
