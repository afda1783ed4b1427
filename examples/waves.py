"""A wave passing through two slits, in ordinary in-place NumPy, with and without `fuse`.

python examples/waves.py [--size N] [--steps N] [--out DIR]
"""

import argparse
import time
from pathlib import Path

import numpy as np
from PIL import Image

import towline

COURANT = 0.5  # the cells that a wave crosses in a step
WAVELENGTH = 16  # in cells


def simulate(now, before, is_open, steps):
    """Advance the heights, which are those of two successive steps, and return the latest."""
    for step in range(steps):
        now[:, 0] = np.sin(2 * np.pi * COURANT * step / WAVELENGTH)  # the source
        centre = now[1:-1, 1:-1]
        curve = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2] - 4 * centre
        before[1:-1, 1:-1] = 2 * centre - before[1:-1, 1:-1] + COURANT**2 * curve
        before[1:-1, 1:-1] *= is_open[1:-1, 1:-1]
        before[0], before[-1] = before[1], before[-2]
        now, before = before, now
    return now


fused = towline.fuse(simulate, strict=True)


def two_slits(size):
    is_open = np.ones((size, size), bool)
    distance = np.abs(np.arange(size) - size // 2)
    is_open[np.abs(distance - size // 12) > 3, size // 8 : size // 8 + 3] = False
    return is_open


async def timed(fn, size, steps):
    now, before = np.zeros((2, size, size), np.float32)
    is_open, start = two_slits(size), time.perf_counter()
    heights = await towline.launch(fn, now, before, is_open, steps)
    return heights, time.perf_counter() - start


def picture(heights, is_open):
    """Crests are red, troughs are blue, and the wall is black."""
    level = np.tanh(4 * heights)
    colours = np.stack([1 + np.minimum(level, 0), 1 - np.abs(level), 1 - np.maximum(level, 0)], -1)
    return Image.fromarray((255 * colours * is_open[..., None]).astype(np.uint8))


async def main(size, steps, out):
    expected, plain = await timed(simulate, size, steps)
    _, first = await timed(fused, size, steps)
    heights, later = await timed(fused, size, steps)
    np.testing.assert_array_equal(heights, expected)
    print(f"{steps} steps on {size} by {size} cells give the same heights with and without fuse.")
    print(f"NumPy: {plain:.3f} s")
    print(f"fused: {later:.3f} s, {plain / later:.1f} times as fast ({first:.3f} s at first)")
    out.mkdir(parents=True, exist_ok=True)
    picture(heights, two_slits(size)).save(out / "waves.png")
    print(f"The picture is {out / 'waves.png'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=500)
    parser.add_argument("--steps", type=int, default=900)
    parser.add_argument("--out", type=Path, default=Path("out"), help="a folder")
    arguments = parser.parse_args()
    if arguments.size < 3 or arguments.steps < 0:
        parser.error("--size must be 3 or more, and --steps 0 or more")
    towline.run(main, arguments.size, arguments.steps, arguments.out)
