"""Config: when a run starts by itself, and who hears how it ended."""

from jepaflow.configs.section import Section


class ScheduleConfig(Section):
    pass


class NotifyConfig(Section):
    pass
