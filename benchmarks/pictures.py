"""What the stages of the picture rows run. Decoding needs no torch, so its workers import none."""

import functools
import io
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

SIDE = 224


def photographs() -> list[str]:
    """The six JPEGs that come with scikit-image, scikit-learn and matplotlib."""
    folders = {
        "skimage": "data",
        "sklearn": "datasets/images",
        "matplotlib": "mpl-data/sample_data",
    }
    return [
        str(path)
        for package, folder in folders.items()
        for path in sorted((Path(find_spec(package).origin).parent / folder).glob("*.jpg"))
    ]


def read(path: str) -> bytes:
    return Path(path).read_bytes()


def decode(data: bytes) -> np.ndarray:
    with Image.open(io.BytesIO(data)) as picture:
        return np.array(picture.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def load(path: str) -> np.ndarray:
    return decode(read(path))


@functools.cache
def model() -> Any:
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = []
    for before, after in (3, 16), (16, 32), (32, 64), (64, 128):
        layers += [nn.Conv2d(before, after, 3, stride=2, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)).eval()


def predict(batch: Any) -> list[float]:
    """The top score of each picture in a list, or in a tensor that a `DataLoader` has stacked."""
    import torch

    pixels = torch.from_numpy(np.stack(batch)) if isinstance(batch, list) else batch
    with torch.inference_mode():
        return model()(pixels.permute(0, 3, 1, 2) / 255).amax(1).tolist()


class Folder:
    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        return load(self.paths[index])
