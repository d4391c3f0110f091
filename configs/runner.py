"""Config: where the sites' work runs."""

from jepaflow.configs.section import Section


class RunnerConfig(Section):
    pass
