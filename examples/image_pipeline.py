"""A branching graph of operators over real pictures, on the CPU or a GPU.

python examples/image_pipeline.py [FOLDER] [--out DIR]

Without a folder it uses the photographs that come with scikit-image.
"""

import argparse
import asyncio
import importlib.util
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import towline
from towline.kernels import DispatchKey, MetaArray, define_op

CPU, CUDA, META = DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.Meta


@define_op
def decode(path):
    """A picture's brightness, as float32."""


@define_op
def normalise(x):
    """To zero mean and unit variance."""


@define_op
def blur(x):
    """A 5 by 5 binomial filter."""


@define_op
def edges(x):
    """The gradient's magnitude."""


@define_op
def statistics(x):
    """The mean, the standard deviation and the maximum."""


@decode.impl(CPU)
def _(path):
    with Image.open(path) as picture:
        picture = ImageOps.exif_transpose(picture)
        return np.asarray(picture if picture.mode[0] in "IF" else picture.convert("L"), np.float32)


def register(key, library):
    """NumPy and CuPy share these kernels' code. `library()` gives the one or the other."""

    @normalise.impl(key)
    def _(x):
        return (x - x.mean()) / (x.std() + np.float32(1e-6))

    @blur.impl(key)
    def _(x):
        x = library().pad(x, 2, mode="edge")
        x = x[:-4] + 4 * x[1:-3] + 6 * x[2:-2] + 4 * x[3:-1] + x[4:]
        return (x[:, :-4] + 4 * x[:, 1:-3] + 6 * x[:, 2:-2] + 4 * x[:, 3:-1] + x[:, 4:]) / 256

    @edges.impl(key)
    def _(x):
        x = library().pad(x, 1, mode="edge")
        across, down = x[1:-1, 2:] - x[1:-1, :-2], x[2:, 1:-1] - x[:-2, 1:-1]
        return library().sqrt(across * across + down * down)

    @statistics.impl(key)
    def _(x):
        return library().stack([x.mean(), x.std(), x.max()])


register(CPU, lambda: np)
register(CUDA, lambda: sys.modules["cupy"])
for operator in (normalise, blur, edges):
    operator.impl(META, lambda x: x)
statistics.impl(META, lambda x: MetaArray([3], x.dtype))


def to_numbers(sharp, soft):
    return [*sharp.tolist(), *soft.tolist()]


def serial(path):
    x = normalise(decode(path))
    return to_numbers(statistics(edges(x)), statistics(edges(blur(x))))


def build(on):
    graph = towline.TaskGraph()
    # The nodes after this one follow their arrays, to the GPU if it is there.
    x = graph.options(on=on)(normalise, graph.add(decode, graph.input("path")))
    sharp = graph.add(statistics, graph.add(edges, x))
    soft = graph.add(statistics, graph.add(edges, graph.add(blur, x)))
    return graph, graph.add(to_numbers, sharp, soft)


def pictures(folder):
    if folder is None:
        package = importlib.util.find_spec("skimage")
        if package is None:
            sys.exit("name a folder of pictures, or install scikit-image for its samples")
        folder = Path(package.origin).parent / "data"
    found = sorted(p for p in folder.glob("*") if p.suffix.lower() in (".png", ".jpg", ".jpeg"))
    return found or sys.exit(f"there is no PNG or JPEG picture in {folder}")


def has_gpu():
    try:
        return towline.current_device() >= 0
    except towline.DeviceError:
        return False


async def main(paths, out):
    graph, result = build("cuda" if has_gpu() else None)
    start = time.perf_counter()
    with towline.profile() as profile:
        runs = [graph.run(result, path=path) for path in paths]
        outcomes = await asyncio.gather(*runs, return_exceptions=True)
    parallel = time.perf_counter() - start

    start, good = time.perf_counter(), 0
    for path, outcome in zip(paths, outcomes, strict=True):
        if isinstance(outcome, Exception):
            print(f"{path.name:28} skipped: {outcome}")
            continue
        np.testing.assert_allclose(outcome, serial(path), rtol=1e-3, atol=1e-4)
        print(f"{path.name:28} mean edge {outcome[0]:.3f}, after blur {outcome[3]:.3f}")
        good += 1
    print(
        f"{good} pictures on the {'GPU' if has_gpu() else 'CPU'} match a serial run: "
        f"{parallel:.2f} s against {time.perf_counter() - start:.2f} s"
    )
    out.mkdir(parents=True, exist_ok=True)
    (out / "pipeline.svg").write_text(graph.to_svg(), encoding="utf-8")
    profile.save(out / "pipeline-trace.json")
    print(f"The graph's picture and a trace for Perfetto are in {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--out", type=Path, default=Path("out"))
    arguments = parser.parse_args()
    towline.run(main, pictures(arguments.folder), arguments.out)
