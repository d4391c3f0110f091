"""What a sweep's trials begin with: their data and, with `model.init`, weights."""

from collections.abc import Callable
from pathlib import Path

from jepaflow.configs.schema import Config
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.prepared import PreparedData
from jepaflow.tasks.experiments.sweep.plan import Beginning, WarmStart
from jepaflow.tasks.registry.initial_weights import initial_weights, resolve_init
from jepaflow.tasks.run.description import StartingPoint
from jepaflow.tasks.sharding.tensors import weights_hash


def beginnings(cache: Path) -> Callable[[Config], Beginning]:
    """Trials that share their data have it prepared once."""
    prepared: dict[str, PreparedData] = {}

    def beginning(config: Config) -> Beginning:
        init = resolve_init(config)
        split = f"{init.source} {init.config.model_dump_json(include={'seed', 'data', 'federation'})}"
        data = prepared[split] = prepared.get(split) or prepare_data(init.config, cache, spec=init.spec)
        if init.source is None:
            return Beginning(init.config, data)
        start, point = initial_weights(init, data), StartingPoint(source=init.source)

        def save(folder: RunFolder) -> None:  # made again, or every trial's weights would wait in memory
            point.save(folder, initial_weights(init, data).weights, None)

        return Beginning(init.config, start.data, WarmStart(point, weights_hash(start.weights), save))

    return beginning
