"""What a site is sent at the end of a run, and what it reports of the three models that it could use."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from jepaflow.configs.section import Value
from jepaflow.tasks.data.at_site import OwnLabels
from jepaflow.tasks.data.prepared import HoldoutRule
from jepaflow.tasks.evaluation.site import EvaluationRequest

# In the order in which they win a tie.
SiteModel = Literal["personal", "shared", "alone"]


class Announcement(Value):
    """How a run ended. It has a `version` if it registered a model. `alone_steps` is 0 if no site trains alone."""

    run: Annotated[str, Field(pattern="^[0-9a-f]{16,32}$")]
    model: str = Field(min_length=1, max_length=256)
    version: PositiveInt | None
    status: Literal["promoted", "registered", "rejected", "aborted"]
    reason: str = Field(max_length=2000)
    rule: HoldoutRule
    alone_steps: NonNegativeInt


class DeliveryRequest(EvaluationRequest):
    """`readouts` are the heads. The model goes to the folder `out`, if there is one, and `traces` are the site's."""

    announcement: Announcement
    own: OwnLabels | None = None
    out: str | None = None
    traces: str | None = None


class SiteScores(Value):
    """Each model's score on `n` of the site's labels, by cross-validation. A site may withhold any of it."""

    uses: SiteModel | None = None
    metric: Literal["balanced_accuracy", "auroc", "mae"] | None = None
    n: int | None = None
    scores: dict[SiteModel, float] = {}
    intervals: dict[SiteModel, tuple[float, float]] = {}
    by_class: dict[SiteModel, dict[str, float]] = {}


class Delivered(Value):
    """`remarks` are for the site's own log."""

    scores: SiteScores
    remarks: tuple[str, ...] = ()
