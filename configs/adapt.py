"""Config: adapting a frozen published model."""

from typing import Annotated, Literal, get_args

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from jepaflow.configs.section import Section

Embedding = Literal["published", "depths", "adapter", "network"]
EMBEDDINGS: tuple[Embedding, ...] = get_args(Embedding)
# What `auto` chooses among; the first wins a tie. `depths` is wide, so slow to fit, and `adapter` keeps what it knows.
CHOICES: tuple[Embedding, ...] = ("network", "adapter", "published")
Feature = tuple[Literal["mean", "spread", "centre"], Annotated[float, Field(gt=0, le=1)]]


class AdaptConfig(Section):
    embedding: Literal["auto", "published", "depths", "adapter", "network"] = Field(
        "auto", description="What is served. `auto` lets the labels choose, and is `network` without any."
    )
    features: tuple[Feature, ...] = Field(
        (("spread", 0.5), ("centre", 0.5), ("mean", 0.75), ("centre", 1.0)),
        min_length=1,
        max_length=12,
        description="Read beside the published embedding: a statistic of the patches, and a share of the depth.",
    )
    viewed: PositiveInt = Field(1500, description="A site's images that also get augmented views, at a pass each.")
    directions: int = Field(512, ge=2, description="The directions that the closed-form adapter keeps.")
    shrinkage: PositiveFloat = Field(0.1, description="The adapter's ridge, as a share of the views' mean variance.")
    neighbours: PositiveInt = Field(5, le=100, description="A sample's nearest neighbours within its site.")
    hops: NonNegativeInt = Field(8, le=100, description="Steps of the random walk over them that finds a partner.")
    noise: float = Field(0.7, ge=0, description="The noise on the small network's inputs, which have unit variance.")
    blocks: NonNegativeInt = Field(0, description="The published model's last blocks that train too, on fresh views.")
    lora_rank: NonNegativeInt = Field(8, description="The rank of the change to their matrices; 0 trains them whole.")
