"""The batch size that a submission asks for."""

import numbers

from jepaflow.configs.schema import Config
from jepaflow.configs.support.own_code import short_name
from jepaflow.tasks.experiments.algoperf.submission import BrokenSubmission, Submission
from jepaflow.tasks.training.device import choose_device
from jepaflow.tasks.training.optimizers.base import is_submission


def with_batch_size(config: Config) -> tuple[Config, tuple[str, ...]]:
    """The config with that size in it, and a note that says which was taken."""
    if not is_submission(config.train.optimizer):
        return config, ()
    submission, default = (
        Submission(config.train.optimizer, choose_device(config.train.device)),
        config.train.batch_size,
    )
    workload = config.name if config.workload.network else short_name(config.model.objective)
    try:
        size = submission.call("get_batch_size", workload)
    except (LookupError, ValueError, NotImplementedError, AssertionError):
        size = None
    if size is None:
        return config, (f"{submission.name} has no batch size for {workload}, so the default is used: {default}",)
    if not isinstance(size, numbers.Integral) or int(size) < 2:
        raise BrokenSubmission(
            f"get_batch_size returned {repr(size)[:40]}; it must return a whole number of 2 or more "
            f"({submission.name}, line {submission.line_of('get_batch_size')})."
        )
    sized = config.model_copy(update={"train": config.train.model_copy(update={"batch_size": int(size)})})
    return sized, (f"{submission.name} sets the batch size for {workload}: {size}, not {default}",) * (size != default)
