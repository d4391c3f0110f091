"""What a sweep's trials begin with: their data and, with `model.init`, weights."""

from collections.abc import Callable
from pathlib import Path

from jepaflow.configs.schema import Config
from jepaflow.configs.workspace import RunFolder
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.federation.starting_point import StartingPoint
from jepaflow.tasks.sharding.hashing import weights_hash
from jepaflow.tasks.sweep.plan import Beginning, WarmStart
from jepaflow.tasks.tracking.origin import origin_of, start_of


def beginnings(cache: Path) -> Callable[[Config], Beginning]:
    """Trials that share their data have it prepared once."""
    prepared: dict[str, PreparedData] = {}

    def beginning(config: Config) -> Beginning:
        origin = origin_of(config)
        split = f"{origin.source} {origin.config.model_dump_json(include={'seed', 'data', 'federation'})}"
        data = prepared[split] = prepared.get(split) or prepare_data(origin.config, cache, spec=origin.spec)
        if origin.source is None:
            return Beginning(origin.config, data)
        start, point = start_of(origin, data), StartingPoint(source=origin.source)

        def save(folder: RunFolder) -> None:  # made again, or every trial's weights would wait in memory
            point.save(folder, start_of(origin, data).weights, None)

        return Beginning(origin.config, start.data, WarmStart(point, weights_hash(start.weights), save))

    return beginning
