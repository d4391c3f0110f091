"""What an exported file says about itself: enough to feed it, read its outputs, and train on from it."""

from pathlib import Path

from pydantic import ValidationError

from jepaflow.configs.data import DataConfig, SignalsConfig
from jepaflow.configs.errors import InputError
from jepaflow.configs.own_code import short_name
from jepaflow.configs.schema import Config
from jepaflow.configs.section import Value
from jepaflow.models.inputs import InputSpec
from jepaflow.tasks.data.prepared import HoldoutRule
from jepaflow.tasks.tracking.card import ModelCard, Prediction
from jepaflow.tasks.verification.contest import with_filters

METADATA_KEY = "jepaflow"


class Blueprint(Value):
    """The file takes `channels` of `spec`. `config` is the network's part alone: no path, site or address."""

    format: int = 1
    run_id: str
    weights_hash: str
    spec: InputSpec
    channels: tuple[str, ...]
    prediction: Prediction | None
    holdout_rule: HoldoutRule
    config: Config

    @classmethod
    def of(cls, card: ModelCard, channels: tuple[str, ...], prediction: Prediction | None) -> "Blueprint":
        full = card.config
        names = {key: short_name(getattr(full.model, key)) for key in ("objective", "encoder")}
        config = Config(
            data=DataConfig(kind=full.data.kind, signals=with_filters(SignalsConfig(), full.data.signals)),
            model=full.model.model_copy(update={"init": "scratch", **names}),
            spectral=full.spectral,
        )
        known = card.model_dump(include={"run_id", "weights_hash", "spec", "holdout_rule"})
        return cls(**known, channels=channels, prediction=prediction, config=config)

    @classmethod
    def parse(cls, text: str, path: Path) -> "Blueprint":
        try:
            blueprint = cls.model_validate_json(text)
        except ValidationError:
            blueprint = None
        if blueprint is None or blueprint.format > cls.model_fields["format"].default:
            raise InputError(f"{path}: its metadata is damaged, or from a later jepaflow. Export it again, or upgrade.")
        return blueprint
