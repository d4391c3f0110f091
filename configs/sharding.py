"""Config: how weights are cut up and kept."""

from typing import Literal

from pydantic import Field, PositiveInt

from jepaflow.configs.section import Section

MAX_SHARDS, MAX_PARITY = 200, 32  # Reed–Solomon over bytes allows 256 together


class ShardingConfig(Section):
    strategy: Literal["layer_wise", "tensor_parallel"] = Field("layer_wise", description="How tensors are dealt out.")
    shards: int = Field(4, ge=1, le=MAX_SHARDS, description="Data shards.")
    parity: int = Field(
        1, ge=0, le=MAX_PARITY, description="Parity shards: so many lost or damaged shards are rebuilt."
    )
    keep_rounds: Literal["all"] | PositiveInt = Field(
        3, description="The latest rounds whose weights and updates are kept; older ones are pruned."
    )
