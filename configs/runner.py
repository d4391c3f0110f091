"""Config: where the sites' work runs."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from jepaflow.configs.section import Section


class RunnerConfig(Section):
    kind: Literal["local", "ray", "remote"] = Field(
        "local", description="`local` processes, a `ray` cluster or `remote` sites. `runner: ray` is short for it."
    )
    address: str | None = Field(
        None, min_length=1, description="The Ray cluster: `HOST:PORT` or `auto`. By default one is started on loopback."
    )
    gpus: float = Field(0.0, ge=0, description="GPUs that Ray reserves for each site or trial; may be a fraction.")

    @model_validator(mode="before")
    @classmethod
    def _from_a_word(cls, given: Any) -> Any:
        if isinstance(given, str):
            return {"kind": given}
        # `--set runner.address=…` replaces the word `ray` with a mapping, and still means Ray.
        if isinstance(given, dict) and (given.get("address") or given.get("gpus")):
            return {"kind": "ray"} | given
        return given

    @model_validator(mode="after")
    def _ray_keys_need_ray(self) -> Self:
        if self.kind != "ray" and (self.address or self.gpus):
            raise ValueError(f"`address` and `gpus` are Ray's, but `kind` is {self.kind}. Set runner.kind to ray")
        return self
