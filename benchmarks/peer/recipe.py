"""What a user of lightly would write: torchvision's views, lightly's LeJEPA loss and head, a four-layer convnet."""

import gzip
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from lightly.loss import LeJEPALoss
from lightly.models.modules.heads import LeJEPAProjectionHead
from lightly.transforms.multi_view_transform import MultiViewTransform
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

FOLDER = Path("/usr/share/datasets/fashion-mnist")
MEAN, STD = 0.286, 0.353
BATCH, LR, WARMUP = 64, 2e-3, 0.05
WIDTHS = (1, 24, 48, 96, 192)


def training_set() -> tuple[np.ndarray, np.ndarray]:
    with gzip.open(FOLDER / "train-images-idx3-ubyte.gz") as images:
        pixels = np.frombuffer(images.read(), np.uint8, offset=16).reshape(-1, 28, 28)
    with gzip.open(FOLDER / "train-labels-idx1-ubyte.gz") as labels:
        return pixels, np.frombuffer(labels.read(), np.uint8, offset=8)


def tone(image: Tensor) -> Tensor:
    gamma, brightness = (2 * torch.rand(2) - 1).tolist()
    return image.pow_(math.exp(gamma)).mul_(1 + 0.5 * brightness).clamp_(0, 1)


class Views(Dataset):
    def __init__(self, images: np.ndarray) -> None:
        crop = transforms.RandomResizedCrop(28, (0.6, 1.0))
        view = transforms.Compose([crop, transforms.RandomHorizontalFlip(), transforms.ToTensor(), tone])
        self.images, self.transform = images, MultiViewTransform([view, view])

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> list[Tensor]:
        return self.transform(Image.fromarray(self.images[index]))


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(
                nn.Sequential(nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU(True))
                for before, after in itertools.pairwise(WIDTHS)
            )
        )
        self.head = LeJEPAProjectionHead(4 * WIDTHS[-1], 256, 32, num_layers=2)

    def embed(self, images: Tensor, depth: int = len(WIDTHS) - 1) -> Tensor:
        return self.layers[:depth]((images - MEAN) / STD).flatten(1)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.embed(images))


class Trainer:
    def __init__(self, images: np.ndarray, total_steps: int, workers: int, mixed: bool = False) -> None:
        self.network, self.total_steps, self.taken, self.mixed = Network(), total_steps, 0, mixed
        # 64 directions, as jepaflow uses: lightly's default of 1,024 would slow it for nothing.
        self.loss = LeJEPALoss(lambda_param=0.05, sigreg_num_vectors=64)
        self.optimizer = torch.optim.AdamW(self.network.parameters(), LR, weight_decay=0.05, fused=True)
        self.batches = self._endless(DataLoader(Views(images), BATCH, True, num_workers=workers, drop_last=True))

    def train(self, steps: int) -> None:
        for views in itertools.islice(self.batches, steps):
            self.optimizer.param_groups[0]["lr"] = self._rate()
            with torch.autocast("cpu", torch.bfloat16, enabled=self.mixed):
                first, second = self.network(torch.cat(views)).float().unflatten(0, (2, 1, -1))
            self.optimizer.zero_grad()
            self.loss(global_proj=first, local_proj=second).backward()
            self.optimizer.step()
            self.taken += 1

    def _rate(self) -> float:
        progress = (self.taken + 1) / self.total_steps
        return LR * min(progress / WARMUP, 0.01 + 0.99 * (1 + math.cos(math.pi * progress)) / 2)

    @staticmethod
    def _endless(loader: DataLoader) -> Iterator[list[Tensor]]:
        while True:
            yield from loader
