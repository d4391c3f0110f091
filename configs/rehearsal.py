"""Config: faults that a run is made to suffer on purpose."""

from pydantic import Field, PositiveFloat, PositiveInt

from jepaflow.configs.section import Section


class Injection(Section):
    fault: str = Field(description="A site fault or a training fault.")
    site: int | str | None = Field(None, description="A site's name, or its number from 0; every site if not set.")
    from_round: PositiveInt = Field(1, description="The first round with the fault, counted from 1.")
    to_round: PositiveInt | None = Field(None, description="The last round with the fault.")
    strength: PositiveFloat | None = Field(None, description="How hard it strikes; each fault has its own default.")

    def strikes(self, site_index: int, site_name: str, round_number: int) -> bool:
        in_time = self.from_round <= round_number <= (self.to_round or round_number)
        return in_time and self.site in (None, site_index, site_name)
