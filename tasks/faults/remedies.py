"""The config change that undoes a finding, where there is one."""

from collections.abc import Callable
from typing import Any

from jepaflow.configs.model import ModelConfig
from jepaflow.configs.schema import Config
from jepaflow.configs.training import TrainConfig
from jepaflow.tasks.faults.finding import Finding, Fix
from jepaflow.tasks.faults.history import History
from jepaflow.tasks.faults.rules.ema import COPYING, MIN_TRAVEL, RESTING_FROM, suited_momentum
from jepaflow.tasks.faults.rules.learning_rate import higher_rate, lower_rate

Changes = dict[str, Any]
_MODEL, _TRAIN = ModelConfig(), TrainConfig()


def _rate(finding: Finding, history: History, config: Config) -> Changes:
    gain = history.trace.lr_gain
    if finding.kind == "dropped" or not gain > 0:
        return {}
    choose = lower_rate if finding.cause == "lr_too_high" else higher_rate
    return {"train.lr": float(f"{choose(history, gain * config.train.lr) / gain:.2g}") or _TRAIN.lr}


def _schedule(finding: Finding, history: History, config: Config) -> Changes:
    return {"train.warmup": _TRAIN.warmup} if finding.kind == "never_warms_up" else {}


def _depth(finding: Finding, history: History, config: Config) -> Changes:
    plain = config.model.encoder == "convnet"
    return {"model.depth": 2} if plain and config.model.depth > _MODEL.depth else {}


def _data_or_length(finding: Finding, history: History, config: Config) -> Changes:
    if finding.kind == "few_samples":
        return {}
    if config.data.subset_frac < 1:
        return {"data.subset_frac": 1.0}
    share = ((finding.step or 0) + 1) / (history.trace.planned_steps or history.length)
    if config.train.epochs:
        return {"train.epochs": float(f"{share * config.train.epochs:.2g}")}
    return {"train.steps": max(1, round(share * config.train.steps))}


def _regulariser(finding: Finding, history: History, config: Config) -> Changes:
    model = config.model
    changes: Changes = {}
    if "lejepa" in model.objective and model.sigreg_weight < _MODEL.sigreg_weight / 5:
        changes["model.sigreg_weight"] = _MODEL.sigreg_weight
    if "lejepa" in model.objective and min(model.projector) < min(_MODEL.projector) / 4:
        changes["model.projector"] = list(_MODEL.projector)
    return changes


def _momentum(finding: Finding, history: History, config: Config) -> Changes:
    """Nothing, where the config's momentum is sound: then the update is not being made."""
    model, planned = config.model, history.trace.planned_steps or history.length
    first, last = (momentum ** max(1.0, (model.ema_steps or 0) / planned) for momentum in model.ema)
    too_slow = (1 - first) * planned < MIN_TRAVEL or (last == 1 and model.ema_ramp < RESTING_FROM)
    if not too_slow and 1 - min(first, last) < COPYING:
        return {}
    changes: Changes = {"model.ema": [suited_momentum(history), 1.0]}
    changes |= {"model.ema_ramp": 1.0} if model.ema_ramp < 1 else {}
    return changes | ({"model.ema_steps": None} if model.ema_steps else {})


REMEDIES: dict[str, Callable[[Finding, History, Config], Changes]] = {
    "lr_too_high": _rate,
    "lr_too_low": _rate,
    "scheduler_misconfigured": _schedule,
    "vanishing_gradients": _depth,
    "overfitting": _data_or_length,
    "collapse": _regulariser,
    "dimensional_collapse": _regulariser,
    "ema_misconfigured": _momentum,
}


def with_remedy(finding: Finding, history: History, config: Config) -> Finding:
    changes = REMEDIES[finding.cause](finding, history, config) if finding.cause in REMEDIES else {}
    return finding.model_copy(update={"fix": Fix(text=finding.fix.text, set=changes)})
