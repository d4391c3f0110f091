"""Config: where the sites' work runs."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from jepaflow.configs.section import Section
from jepaflow.configs.sharding import check_url

# The keys that only one kind has.
OWN_KEYS = {"ray": ("address", "gpus"), "remote": ("store",)}


class RunnerConfig(Section):
    kind: Literal["local", "ray", "remote"] = Field(
        "local", description="`local` processes, a `ray` cluster or `remote` sites. `runner: ray` is short for it."
    )
    address: str | None = Field(
        None, min_length=1, description="The Ray cluster: `HOST:PORT` or `auto`. By default one is started on loopback."
    )
    gpus: float = Field(0.0, ge=0, description="GPUs that Ray reserves for each site or trial; may be a fraction.")
    store: str | None = Field(
        None, min_length=1, description="Remote sites: the bucket shared with them, such as `s3://bucket/study`."
    )
    patience: PositiveFloat = Field(
        120.0, description="Seconds after which a silent remote site, or a job that Ray cannot start, counts as down."
    )

    @model_validator(mode="before")
    @classmethod
    def _from_a_word(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return {"kind": given} if isinstance(given, str) else given
        # `--set runner.address=…` replaces the word `ray` with a mapping, and still means Ray.
        implied = [kind for kind, keys in OWN_KEYS.items() if any(given.get(key) for key in keys)]
        return {"kind": implied[0]} | given if implied else given

    @model_validator(mode="after")
    def _keys_fit_the_kind(self) -> Self:
        for kind, keys in OWN_KEYS.items():
            for key in keys:
                if getattr(self, key) and self.kind != kind:
                    raise ValueError(f"`{key}` is not for a {self.kind} runner. Remove it, or set runner.kind={kind}")
        check_url("store", self.store)
        return self
