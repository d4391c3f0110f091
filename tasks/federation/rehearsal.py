"""Site faults that `inject` can name."""

SITE_FAULTS: dict[str, str] = {}
