"""`jepaflow evaluate`."""

from jepaflow.cli.result import Repeated, Result
from jepaflow.configs.support.errors import InputError

SETTABLE = ("data", "views", "verification", "spectral.timesteps", "spectral.attributes", "spectral.max_samples")


def evaluate(model: str, /, *, data: Repeated, set: Repeated = ()) -> Result:
    """Score a model's own head on new labels, and its encoder beside an untrained one and the raw input.

    Parameters
    ----------
    model
        A model URI, such as models:/digits@champion.
    data
        The data: a folder or a file. May be repeated.
    set
        KEY=VALUE, for keys under data, views, verification and spectral, such as data.labels=labels.csv.
    """
    from jepaflow.configs.federation import ONE_SITE
    from jepaflow.configs.loading import parse_overrides

    overrides = parse_overrides(set)
    from rich.console import Group
    from rich.text import Text

    from jepaflow.cli.run import MAX_RECALLS, table
    from jepaflow.configs.support.text import printable
    from jepaflow.models.encoders.hub import HUGGING_FACE
    from jepaflow.running import resolve_config
    from jepaflow.tasks.registry.assessment import assess
    from jepaflow.tasks.registry.published import load_published
    from jepaflow.tasks.registry.versions import load_model
    from jepaflow.tasks.report.wording import HEAD_COLUMNS, head_rows, probe_columns, probe_row, recall_lines
    from jepaflow.tasks.run.summary import METRIC_NAMES, figure

    size = dict(overrides).get("data.image_size", "auto")
    stored = load_published(model, size) if model.startswith(HUGGING_FACE) else load_model(model)
    trained_on = stored.card.config
    settable = SETTABLE if trained_on.model.objective == "spectral" else (*SETTABLE, "spectral.schedule")
    for key, _ in overrides:
        if not f"{key}.".startswith(tuple(f"{prefix}." for prefix in settable)):
            raise InputError(f"--set {key}: is fixed by the model. What can be set: {', '.join(settable)}.")
    alone = [("federation", ONE_SITE), ("inject", [])]
    alone.append(("runner", "local"))
    config = resolve_config(trained_on, data, [*alone, *overrides])
    if config.data.source != trained_on.data.source:  # the training data's tables say nothing of other data
        config = resolve_config(trained_on, data, [*alone, ("data", {"labels": "auto", "group": None}), *overrides])
    result = assess(stored, config)

    measures = [
        [name, figure(value), figure(result["untrained"].get(name))] for name, value in result["trained"].items()
    ]
    recovered = [
        [attribute, figure(values["energy_ratio"]), figure(values["in_sample"])]
        for attribute, values in result["recoverability"].items()
    ]
    registered = [
        [
            head["target"],
            METRIC_NAMES.get(head["metric"], "MAE"),
            figure(head["value"], head["metric"]),
            " to ".join(figure(bound, head["metric"]) for bound in head["interval"]),
            figure(head["calibration_error"]),
            f"{head['n']:,}",
        ]
        for head in result["registered_heads"]
    ]
    tables = [
        (("registered head", "metric", "score", "95% interval", "calibration error", "new labels"), registered),
        (("measure", "trained", "untrained"), measures),
        (HEAD_COLUMNS, head_rows(result["heads"], result["baselines"])),
        (probe_columns(result["baselines"]), [probe_row(probe) for probe in result["probes"]]),
        (("attribute", "energy ratio", "in sample"), recovered),
    ]
    lines = [*result["notes"], result["verification"]["checks"][-1]["reason"]]
    lines += [f"Registered head: {line}" for line in recall_lines(result["registered_heads"], MAX_RECALLS)]
    notes = Text("\n".join(map(printable, lines + recall_lines(result["heads"], MAX_RECALLS))))
    return Result({"model_uri": model, **result}, Group(notes, *(table(*each) for each in tables if each[1])))
