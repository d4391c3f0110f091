"""The learning rate over a site's whole run, across rounds."""

import math

from jepaflow.configs.training import TrainConfig


def learning_rate(config: TrainConfig, step: int, total_steps: int) -> float:
    """A linear warm-up to `lr`, then half a cosine down to `final_lr_ratio` of it. Steps count from 0."""
    warmup = round(config.warmup * total_steps)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    if config.optimizer == "schedule_free_adamw":  # its averaging takes the decay's place
        return config.lr
    decay = (1 + math.cos(math.pi * (step - warmup) / max(1, total_steps - warmup))) / 2
    return config.lr * (config.final_lr_ratio + (1 - config.final_lr_ratio) * decay)
