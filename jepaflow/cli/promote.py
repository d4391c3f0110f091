"""`jepaflow promote`."""

from jepaflow.cli.result import Result


def promote(model: str, /, *, reason: str = "") -> Result:
    """Make a model version the champion, whatever its scores. The move is recorded.

    Parameters
    ----------
    model
        A version, such as models:/digits/3.
    reason
        Why, for the record.
    """
    from jepaflow.cli.succession import succession
    from jepaflow.tasks.tracking import champion
    from jepaflow.tasks.tracking.registry import find_version, load_model

    name, version = find_version(model)
    load_model(f"models:/{name}/{version}")  # a damaged version must not be served
    return succession(name, version, champion.promote(name, version, reason))
