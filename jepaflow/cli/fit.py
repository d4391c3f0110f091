"""`jepaflow fit`."""

from jepaflow.cli.result import Repeated, Result
from jepaflow.cli.run import reported


def fit(model: str, /, *, data: Repeated = (), set: Repeated = ()) -> Result:
    """Put new heads on a registered model's encoder, and enter the result against the champion.

    Parameters
    ----------
    model
        A model URI, such as models:/cells@champion.
    data
        The data: a folder or a file. May be repeated. By default the model's own, at its sites if it has any.
    set
        KEY=VALUE, with a YAML value, such as data.labels=labels.csv. May be repeated.
    """
    from jepaflow import running

    return reported(lambda: running.fit(model, data=data, set=set))
