"""The public surface is as surface.txt has it, and docs/reference.md lists it.

To add to it, describe the new name on that page and run this file: `python tests/release/test_surface.py`. That only
adds lines. A line that has been released must stay true.
"""

import ast
import dataclasses
import functools
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import numpy as np
from cyclopts import App
from pydantic import BaseModel

import jepaflow
from jepaflow import extend
from jepaflow.cli import result
from jepaflow.cli.main import COMMANDS
from jepaflow.cli.run import EXIT_CODES
from jepaflow.configs.explain import sections_in
from jepaflow.configs.loading import PRESETS, WORKLOADS
from jepaflow.configs.schema import Config
from jepaflow.configs.site import SiteSettings
from jepaflow.flows.runtime.servers.deployments import FLOWS
from jepaflow.model import Model
from jepaflow.models.encoders.registry import ENCODERS
from jepaflow.models.objectives.registry import OBJECTIVES
from jepaflow.serving.app import Answer, Health, Prediction
from jepaflow.tasks.cleanup.webhook import Notice
from jepaflow.tasks.evaluation.head import Head
from jepaflow.tasks.evaluation.head_scores import BaselineScore, HeadScore, ModelCost
from jepaflow.tasks.evaluation.probes import Probe
from jepaflow.tasks.evaluation.scores import Gain
from jepaflow.tasks.evaluation.spectral.measures import SpectralMeasures
from jepaflow.tasks.experiments.check.matrix import Matrix
from jepaflow.tasks.experiments.drill.score import Score
from jepaflow.tasks.experiments.sweep.summary import SweepSummary
from jepaflow.tasks.faults.finding import Finding, Fix
from jepaflow.tasks.faults.watch import Watch
from jepaflow.tasks.federation.aggregators.registry import AGGREGATORS
from jepaflow.tasks.federation.injection import SITE_FAULTS
from jepaflow.tasks.run.summary import Status, Summary
from jepaflow.tasks.training.injection.registry import TRAINING_FAULTS
from jepaflow.tasks.training.optimizers.base import OPTIMIZERS
from jepaflow.tasks.verification.champion import ChampionComparison
from jepaflow.tasks.verification.checks import Check
from jepaflow.tasks.verification.gate import Verification

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_name("surface.txt")
PAGE = (ROOT / "docs" / "reference.md").read_text().splitlines()

# Other parts of jepaflow call these, so they have no underscore. They are promised to nobody.
INTERNAL = {
    *("Model.__init__", "Watch.__init__", "Watch.trace", "Objective.embedder", "Objective.roles", "Objective.weights"),
    *("Embedder.embed_noisy", "Embedder.normalise", "Embedder.pool", "Batch.take"),
    *("Objective.fitted_modules", "Objective.training_batches", "Batch.on_cpu"),
}
RECORDS = {
    "summary": Summary,
    "verification": Verification,
    "checks": Check,
    "gain": Gain,
    "probes": Probe,
    "heads": HeadScore,
    "baselines": BaselineScore,
    "distillation": ModelCost,
    "spectral": SpectralMeasures,
    "champion": ChampionComparison,
    "faults": Finding,
    "fix": Fix,
    "notify.webhook": Notice,
    "POST /predict": Answer,
    "GET /health": Health,
    "jepaflow sweep": SweepSummary,
    "jepaflow check": Matrix,
    "jepaflow drill": Score,
}
REGISTRIES = {
    "preset": PRESETS,
    "workload": WORKLOADS,
    "model.objective": OBJECTIVES,
    "model.encoder": ENCODERS,
    "train.optimizer": OPTIMIZERS,
    "federation.aggregator": AGGREGATORS,
    "inject.fault": [*SITE_FAULTS, *TRAINING_FAULTS],
}


class Entry(typing.NamedTuple):
    """The page must have `name` in a row that has `owner`. An entry without an owner is on a page of its own."""

    owner: str
    name: str
    detail: str = ""

    def __str__(self):
        return " ".join(filter(None, (self.owner and f"{self.owner}:", self.name, self.detail)))


def parameters(function):
    return enumerate(each for each in inspect.signature(function).parameters.values() if each.name != "self")


def default(parameter):
    return "required" if parameter.default is parameter.empty else f"= {parameter.default!r}"


def choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for inner in typing.get_args(annotation) for choice in choices(inner)]


def command(owner, target):
    if isinstance(target, App):
        for name in (name for name in target if not name.startswith("-")):
            yield from command(f"{owner} {name}", target[name].default_command)
        return
    yield Entry(owner, "")
    for place, each in parameters(target):
        if each.kind is each.KEYWORD_ONLY:
            flag = f"--{each.name.replace('_', '-')}"
            yield Entry(owner, flag, default(each))
            yield from (Entry(owner, flag, f"may be {choice}") for choice in choices(each.annotation))
        else:
            yield Entry(
                owner, "", f"argument {place} {'repeats' if each.kind is each.VAR_POSITIONAL else default(each)}"
            )


def signature(owner, function):
    yield Entry(owner, "")
    for place, each in parameters(function):
        yield Entry(owner, each.name, f"{'by name' if each.kind is each.KEYWORD_ONLY else place} {default(each)}")


def python_name(name, thing):
    if not inspect.isclass(thing):
        yield from signature(name, thing)
    elif issubclass(thing, Exception):
        yield Entry(name, thing.__base__.__name__)
    else:
        members = {*vars(thing), *re.findall(r"self\.(\w+) = ", inspect.getsource(thing))}
        members |= set(thing.model_fields if issubclass(thing, BaseModel) else ())
        for member in members - {"model_config"}:
            if f"{name}.{member}" in INTERNAL or (member.startswith("_") and member != "__init__"):
                continue
            if member == "__init__" or inspect.isfunction(getattr(thing, member, None)):
                yield from signature(f"{name}.{member}".removesuffix(".__init__"), getattr(thing, member))
            elif not (dataclasses.is_dataclass(thing) and member in thing.__dataclass_fields__):
                yield Entry(name, member)


def flow(name):
    """From its source, since importing Prefect takes seconds. Its UI is built from the types."""
    tree = ast.parse((ROOT / "flows" / f"{name}.py").read_text())
    (given,) = (node.args for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == name)
    for place, (each, value) in enumerate(zip(given.args, given.defaults, strict=True)):
        yield Entry(FLOWS[name], each.arg, f"{place} {ast.unparse(each.annotation)} = {ast.unparse(value)}")


def config_keys(section, prefix):
    for name, field in section.model_fields.items():
        yield Entry("", prefix + name)
        yield from (Entry("", prefix + name, f"may be {choice}") for choice in choices(field.annotation))
        for inner in sections_in(field.annotation):
            yield from config_keys(inner, f"{prefix}{name}.")


def variables():
    for folder in ("jepaflow", "flows", "tasks", "models", "configs"):
        for text in map(Path.read_text, (ROOT / folder).rglob("*.py")):
            yield from re.findall(r'"(JEPAFLOW_\w+)"', text)
            yield from re.findall(r'environ\.get\("((?:MLFLOW|PREFECT|HF|OMP)_\w+)"', text)


@functools.cache
def surface():
    found = [Entry(name, "") for name in variables()]
    for name, (target, _) in COMMANDS.items():
        found += command(f"jepaflow {name}", pkgutil.resolve_name(target))
    for name in jepaflow.__all__:
        found += python_name(f"jepaflow.{name}", getattr(jepaflow, name))
    for thing in (Model, Watch, *(getattr(extend, name) for name in extend.__all__)):
        found += python_name(thing.__name__, thing)
    for name in FLOWS:
        found += flow(name)
    found += [Entry(owner, key) for owner, record in RECORDS.items() for key in record.model_fields]
    found += [Entry("POST /predict", key) for key in Prediction.model_fields]
    found += [Entry("Summary", name) for name in ("passed", "finished") if hasattr(Summary, name)]
    found += [Entry("", f"exit {name}", str(code)) for name, code in vars(result).items() if name.isupper()]
    found += [Entry("status", status, f"exits {EXIT_CODES.get(status, 0)}") for status in choices(Status)]
    for classes in ((), ("a",)):
        outputs = Head("target", classes, np.ones((1, 1)), np.ones(1)).outputs(np.ones((1, 1)))
        found += [Entry("mlflow models serve", name, values.dtype.kind) for name, values in outputs.items()]
    found += [Entry("", key, f"may be {name}") for key, names in REGISTRIES.items() for name in names]
    return {*found, *config_keys(Config, "config "), *config_keys(SiteSettings, "site config ")}


def pinned():
    return set(PINNED.read_text().splitlines())


def rows_of(owner):
    return " ".join(row for row in PAGE if re.search(rf"`{re.escape(owner)}(?![\w.])", row.partition(" | ")[0]))


def test_nothing_that_is_pinned_has_gone_or_changed():
    assert sorted(pinned() - set(map(str, surface()))) == []


def test_nothing_is_public_without_being_pinned():
    assert sorted(set(map(str, surface())) - pinned()) == [], __doc__


def test_the_page_lists_all_of_it():
    def listed(owner, name):
        return rows_of(owner) and (not name or name in re.findall(r"[\w-]+", rows_of(owner)))

    assert sorted(str(each) for each in surface() if each.owner and not listed(each.owner, each.name)) == []


def test_the_page_lists_no_flag_that_does_not_exist():
    commands = {each.owner for each in surface() if each.owner.startswith("jepaflow ")}
    shown = {(owner, flag) for owner in commands for flag in re.findall(r"--[\w-]+", rows_of(owner))}
    assert shown == {(each.owner, each.name) for each in surface() if each.name.startswith("--")}


if __name__ == "__main__":
    PINNED.touch()
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | set(map(str, surface())))))
