"""The workloads' metrics, over tokens where the real ones are over words."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import torch
from sklearn.metrics import average_precision_score
from torch import Tensor
from torch.nn import functional

Sentences = Sequence[Sequence[int]]


def ssim(predicted: Tensor, truth: Tensor) -> float:
    """Structural similarity (Wang et al., 2004) of images [B, H, W] in [0, 1], over 7×7 windows."""
    moments = torch.stack([predicted, truth, predicted**2, truth**2, predicted * truth], 1)
    x, y, xx, yy, xy = functional.avg_pool2d(moments, 7, 1).unbind(1)
    brightness = (2 * x * y + 0.01**2) / (x**2 + y**2 + 0.01**2)
    return float((brightness * (2 * (xy - x * y) + 0.03**2) / (xx - x**2 + yy - y**2 + 0.03**2)).mean())


def greedy_ctc(frames: Sequence[int]) -> list[int]:
    """Repeats are merged, and then blanks (0) are dropped."""
    return [token for token, _ in itertools.groupby(frames) if token]


def word_error_rate(predicted: Sentences, truth: Sentences) -> float:
    errors = 0
    for ours, theirs in zip(predicted, truth, strict=True):
        row = list(range(len(theirs) + 1))
        for count, word in enumerate(ours, 1):
            above, row = row, [count]
            for place, wanted in enumerate(theirs):
                row.append(min(above[place] + (word != wanted), above[place + 1] + 1, row[-1] + 1))
        errors += row[-1]
    return errors / sum(map(len, truth))


def bleu(predicted: Sentences, truth: Sentences) -> float:
    """Corpus BLEU-4 (Papineni et al., 2002), from 0 to 100, of sentences that are as long as their references."""

    def grams(words: Sequence[int], size: int) -> Counter[tuple[int, ...]]:
        return Counter(tuple(words[start : start + size]) for start in range(len(words) - size + 1))

    precisions = []
    for size in range(1, 5):
        pairs = [(grams(ours, size), grams(theirs, size)) for ours, theirs in zip(predicted, truth, strict=True)]
        matches = sum((ours & theirs).total() for ours, theirs in pairs)
        precisions.append(matches / max(1, sum(ours.total() for ours, _ in pairs)))
    return 100 * math.prod(precisions) ** 0.25


def mean_average_precision(logits: Tensor, labels: Tensor, known: Tensor) -> float:
    """Over the tasks that have a positive and a negative among their known labels. All are [B, tasks]."""
    if not logits.isfinite().all():
        return math.nan
    tasks = [(truth[kept], scores[kept]) for scores, truth, kept in zip(logits.T, labels.T, known.T > 0, strict=True)]
    scores = [average_precision_score(truth, scores) for truth, scores in tasks if 0 < truth.mean() < 1]
    return float(sum(scores) / len(scores))
