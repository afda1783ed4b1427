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
        if picture.has_transparency_data:  # put it on white, as a viewer would
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        return np.asarray(picture if picture.mode[0] in "IF" else picture.convert("L"), np.float32)


# Plain array code, which runs on NumPy's arrays and CuPy's. `fuse` compiles each function.


def standardised(x):
    return (x - x.mean()) / (x.std() + 1e-6)


def binomial(x):
    x = x[:-4] + 4 * x[1:-3] + 6 * x[2:-2] + 4 * x[3:-1] + x[4:]
    return (x[:, :-4] + 4 * x[:, 1:-3] + 6 * x[:, 2:-2] + 4 * x[:, 3:-1] + x[:, 4:]) / 256


def gradient(x):
    across, down = x[1:-1, 2:] - x[1:-1, :-2], x[2:, 1:-1] - x[:-2, 1:-1]
    return np.sqrt(across * across + down * down)


def moments(x):
    return x.mean(), x.std(), x.max()


PLAIN = standardised, binomial, gradient, moments
FUSED = tuple(map(towline.fuse, PLAIN))


def register(key, standardised, binomial, gradient, moments):
    return [
        normalise.impl(key, standardised),
        blur.impl(key, lambda x: binomial(np.pad(x, 2, mode="edge"))),
        edges.impl(key, lambda x: gradient(np.pad(x, 1, mode="edge"))),
        statistics.impl(key, lambda x: np.stack(moments(x))),
    ]


register(CPU, *FUSED)
register(CUDA, *FUSED)
for operator in (normalise, blur, edges):
    operator.impl(META, lambda x: x)
statistics.impl(META, lambda x: MetaArray([3], x.dtype))


def to_numbers(sharp, soft):
    return [*sharp.tolist(), *soft.tolist()]


def serially(images, kernels):
    """The pipeline after decoding, on this thread and the CPU. Also returns its seconds."""
    handles, results, start = register(CPU, *kernels), [], time.perf_counter()
    for image in images:
        x = normalise(image)
        results.append(to_numbers(statistics(edges(x)), statistics(edges(blur(x)))))
    for handle in handles:
        handle.remove()
    return results, time.perf_counter() - start


def build(on):
    graph = towline.TaskGraph()
    # Later nodes run where their arrays are, so on the GPU if this node puts them there.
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
    if not folder.is_dir():
        sys.exit(f"{folder} is not a folder")
    found = sorted(p for p in folder.iterdir() if p.suffix.lower() in Image.registered_extensions())
    return found or sys.exit(f"there is no picture in {folder}")


def has_gpu():
    try:
        return towline.current_device() >= 0
    except towline.DeviceError:
        return False


async def main(paths, out):
    graph, result = build("cuda" if has_gpu() else None)
    with towline.profile() as profile:
        runs = [graph.run(result, path=path) for path in paths]
        outcomes = await asyncio.gather(*runs, return_exceptions=True)

    good = {}
    for path, outcome in zip(paths, outcomes, strict=True):
        if isinstance(outcome, Exception):
            print(f"{path.name:28} skipped: {outcome}")
        else:
            print(f"{path.name:28} mean edge {outcome[0]:.3f}, after blur {outcome[3]:.3f}")
            good[path] = outcome
    if not good:
        sys.exit("none of the pictures could be read")

    images = list(map(decode, good))
    expected, plain = serially(images, PLAIN)
    np.testing.assert_allclose(list(good.values()), expected, rtol=1e-3, atol=1e-4)
    print(f"{len(good)} pictures on the {'GPU' if has_gpu() else 'CPU'} match a serial NumPy run.")
    fused = min(serially(images, FUSED)[1] for _ in range(2))  # the first may have to compile
    plain = min(plain, serially(images, PLAIN)[1])
    print(f"Once compiled, fused kernels take {fused:.3f} s, and NumPy {plain:.3f} s:", end=" ")
    print(f"a gain of {plain / fused:.1f} times.")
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
