"""Config: when a run starts by itself, and who is notified of its result."""

import difflib
import re
import zoneinfo
from datetime import datetime
from typing import Literal, Self

from cronsim import CronSim, CronSimError
from pydantic import Field, field_validator, model_validator

from jepaflow.configs.section import Section

UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
MAX_INTERVAL = 366 * UNIT_SECONDS["d"]


class ScheduleConfig(Section):
    cron: str | None = Field(None, description='Minute, hour, day, month and weekday, such as `"0 2 * * *"`.')
    interval: int | None = Field(
        None, gt=0, le=MAX_INTERVAL, description="In place of `cron`: seconds, or such as `30m`, `6h` or `1d`."
    )
    timezone: str = Field("UTC", description="The zone that `cron` is read in, such as `Europe/Lisbon`.")

    @field_validator("cron")
    @classmethod
    def _fires(cls, cron: str | None) -> str | None:
        try:
            if cron is None or (len(cron.split()) == 5 and next(CronSim(cron, datetime.now()), None)):
                return cron
        except CronSimError:
            pass
        raise ValueError('should be a cron line of five fields that fires some day, such as "0 2 * * *"')

    @field_validator("interval", mode="before")
    @classmethod
    def _in_seconds(cls, interval: object) -> object:
        if not isinstance(interval, str | bool):
            return interval
        if parts := re.fullmatch(r"([0-9]{1,9}) ?([smhd]?)", str(interval)):
            return int(parts[1]) * UNIT_SECONDS[parts[2] or "s"]
        raise ValueError("should be seconds, or such as 30m, 6h or 1d")

    @field_validator("timezone")
    @classmethod
    def _is_known(cls, zone: str) -> str:
        if zone != "UTC" and zone not in (zones := zoneinfo.available_timezones()):
            nearest = difflib.get_close_matches(zone, zones, n=1) or ["Europe/Lisbon"]
            raise ValueError(f"should be a time zone's name, such as {nearest[0]}")
        return zone

    @model_validator(mode="after")
    def _has_one_rule(self) -> Self:
        if (self.cron is None) == (self.interval is None):
            raise ValueError("give either `cron` or `interval`")
        return self


class NotifyConfig(Section):
    webhook: str | None = Field(
        None, description="Where a run's result is posted: `$NAME`, a variable with the URL; or an `http://` URL."
    )
    when: tuple[Literal["promoted", "registered", "rejected", "aborted", "failed", "skipped"], ...] = Field(
        ("rejected", "aborted", "failed"), description="The results that are posted."
    )

    @field_validator("webhook")
    @classmethod
    def _is_an_address(cls, webhook: str | None) -> str | None:
        if webhook is not None and not re.fullmatch(r"https?://[^\s/]\S*|\$\w+", webhook):
            raise ValueError("should start with http:// or https://, or name an environment variable, as in $SLACK_URL")
        # Hosted services put the secret in the path, and a config is stored in MLflow and with every model.
        if re.match(r"https://[^/]+/.", webhook or ""):
            raise ValueError("may hold a secret. Keep it in an environment variable, and write its name, as $SLACK_URL")
        return webhook
