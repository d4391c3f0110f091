"""A Hugging Face model's frozen features, on the hold-out and with the probes that a run on the same images has.

    python benchmarks/pretrained.py ../shared/data/eurosat/images [SIDE] [ID]

By default the images are enlarged to the side that the model was trained on, which suits it best and costs the most.
"""

import json
import sys
import tempfile
from pathlib import Path

from jepaflow.configs.loading import load_config
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.evaluation.probes import Embedded, labelled_pool, probe_features
from jepaflow.tasks.registry.initial_weights import initial_weights, resolve_init

RESNET = "timm/resnet18.a1_in1k"


def frozen_accuracy(images: Path, side: int | str = "auto", name: str = RESNET) -> dict[str, float]:
    """By kind of probe. A sample's side of the split is decided before it is resized, so it is the run's."""
    origin = resolve_init(
        load_config("images", {"data.source": images, "data.image_size": side, "model.init": f"hf:{name}"})
    )
    with tempfile.TemporaryDirectory() as cache:
        data = prepare_data(origin.config, Path(cache), spec=origin.spec)
        objective = build_objective(origin.config, data.spec).eval()
        objective.load_state_dict(initial_weights(origin, data).weights)
        pool, protocols = labelled_pool(data, origin.config.verification)
        features, held_out = {name: pool.embed(objective.embedder())}, pool.column(lambda samples: samples.held_out)
    (measured,) = probe_features(Embedded(features), protocols[:1], held_out).probes.values()
    sizes = {"side": data.spec.size[0], "held_out": measured["linear"].scores.samples}
    return sizes | {kind: each.scores.mean for kind, each in measured.items()}


if __name__ == "__main__":
    folder, *choices = sys.argv[1:]
    print(json.dumps(frozen_accuracy(Path(folder), *choices)))
