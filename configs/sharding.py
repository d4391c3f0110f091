"""Config: how weights are cut up and kept."""

import re
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from jepaflow.configs.section import Section

MAX_SHARDS, MAX_PARITY = 200, 32  # Reed–Solomon over bytes allows 256 together


def check_url(key: str, url: str | None) -> None:
    """For a model validator, whose error does not repeat the value as a field's does."""
    if url is None:
        return
    if re.search(r"[@?#]", url):
        raise ValueError(f"{key}: cannot hold @ ? or #. Put credentials in the environment, as AWS_ACCESS_KEY_ID etc")
    if not re.fullmatch(r"file:///.*|(?!file:)[a-z][a-z0-9]*://[^/\s].*", url):
        raise ValueError(f"{key}: {url!r:.80} is not a URL. Write s3://BUCKET/PREFIX, or file:///PATH for a folder")


class ShardingConfig(Section):
    store: str | None = Field(
        None, description="Where shards are kept, such as `s3://bucket/prefix`; by default in the run's folder."
    )
    strategy: Literal["layer_wise", "tensor_parallel"] = Field(
        "layer_wise", description="How tensors are assigned to shards."
    )
    shards: int = Field(4, ge=1, le=MAX_SHARDS, description="Data shards.")
    parity: int = Field(
        1, ge=0, le=MAX_PARITY, description="Parity shards: so many lost or damaged shards are rebuilt."
    )
    keep_rounds: Literal["all"] | PositiveInt = Field(
        3, description="The latest rounds whose weights and updates are kept; older ones are pruned."
    )

    @model_validator(mode="after")
    def _store_is_a_url(self) -> Self:
        check_url("store", self.store)
        return self
