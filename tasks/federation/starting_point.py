"""What a run started from, where that was not scratch."""

from jepaflow.configs.section import Value


class StartingPoint(Value):
    """`model.init`, resolved once. `weights` is round 0 in the run's store, so nothing later needs the source.

    `source` names a version, never an alias. `foreign` weights say nothing of the samples that they were trained on.
    With `split_changed`, some ancestor was split by another rule than this run.
    """

    source: str
    weights: str
    foreign: bool
    split_changed: bool
