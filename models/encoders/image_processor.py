"""A published model's preprocessing, as an InputSpec."""

from typing import Any

import numpy as np
from PIL import Image

from jepaflow.models.inputs import STRETCH, InputSpec, Resize

CHANNELS = {1: ("grey",), 3: ("red", "green", "blue")}
# From this side on, ConvNeXt's processor stretches the whole image.
CONVNEXT_UNCROPPED = 384


def of_processor(settings: dict[str, Any]) -> InputSpec:
    """From the settings of one of transformers' image processors."""
    size = settings["size"]
    side = resized = _side(size)
    keep_aspect = isinstance(size, dict) and bool(size.get("shortest_edge"))
    if settings.get("do_center_crop"):
        side = _side(settings["crop_size"])
    if settings.get("image_processor_type", "").startswith("ConvNext") and side >= CONVNEXT_UNCROPPED:
        keep_aspect = False
    elif keep_aspect and settings.get("crop_pct"):
        resized = int(resized / settings["crop_pct"])
    interpolation: Any = Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR)).name.lower()
    mean, std = np.array(settings["image_mean"], float), np.array(settings["image_std"], float)
    if not settings.get("do_normalize", True):
        mean, std = np.zeros_like(mean), np.ones_like(std)
    white = round(255 * settings.get("rescale_factor", 1 / 255), 9) if settings.get("do_rescale", True) else 255
    resize = Resize(keep_aspect=keep_aspect, crop_pct=side / resized, interpolation=interpolation)
    return _spec(side, (mean / white).tolist(), (std / white).tolist(), resize)


def of_timm(settings: dict[str, Any]) -> InputSpec:
    """From timm's `pretrained_cfg`, as its `create_transform` reads it. The defaults are timm's."""
    side = settings["input_size"][-1]
    resize = Resize(
        keep_aspect=settings.get("crop_mode") != "squash",
        crop_pct=side / int(side / settings.get("crop_pct", 0.875)),
        interpolation=settings.get("interpolation", "bicubic"),
        round_offset=True,
    )
    return _spec(side, settings["mean"], settings["std"], resize)


def reproduces(spec: InputSpec, processor: Any) -> bool:
    """Whether the two make the same of a wide image of noise. A few processors also pad, or reorder the channels."""
    planes = np.random.default_rng(0).integers(256, size=(len(spec.channels), 61, 83), dtype=np.uint8)
    theirs = np.asarray(processor(planes, input_data_format="channels_first")["pixel_values"][0])
    resized = np.array([(spec.resize or STRETCH).apply(Image.fromarray(plane), *spec.size) for plane in planes])
    ours = ((resized.T / 255 - spec.mean) / spec.std).T
    return ours.shape == theirs.shape and np.allclose(ours, theirs, atol=1e-4)


def _side(size: int | dict[str, int | None]) -> int:
    return size if isinstance(size, int) else min(filter(None, size.values()))


def _spec(side: int, mean: list[float], std: list[float], resize: Resize) -> InputSpec:
    return InputSpec(
        kind="image",
        channels=CHANNELS.get(len(mean), tuple(f"band-{index}" for index in range(len(mean)))),
        size=(side, side),
        mean=mean,
        std=std,
        bounds=(0.0, 1.0),
        resize=None if resize == STRETCH else resize,
    )
