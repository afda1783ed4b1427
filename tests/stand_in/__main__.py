"""Build the stand-in, and run Python on it: `python tests/stand_in --only torch -- script.py`.

It needs x86-64 Linux, g++, nm, and the packages of `requirements/cuda.txt`.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = Path(sys.prefix, "stand_in")
TOOLKIT = Path(sysconfig.get_path("purelib"), "nvidia")


def build():
    sources = sorted(HERE.glob("*.cpp"))
    last = BUILD / "runtime_of_cupy.so"
    if last.exists() and all(
        p.stat().st_mtime < last.stat().st_mtime for p in HERE.glob("*.[ch]*")
    ):
        return
    BUILD.mkdir(exist_ok=True)
    # NVIDIA's own headers, so that the compiler checks each function's name and signature.
    headers = TOOLKIT.glob("cu*/include")
    compiler = ["g++", "-std=c++20", "-Wall", "-Werror", "-shared", "-fPIC", "-pthread"]
    compiler += ["-Wno-deprecated-declarations", "-Wl,-Bsymbolic"]
    compiler += [f"-isystem{folder}" for folder in headers]
    runtime, driver = HERE / "runtime.cpp", BUILD / "libcuda.so.1"
    sources.remove(runtime)
    subprocess.run([*compiler, *sources, "-Wl,-soname,libcuda.so.1", "-o", driver], check=True)
    subprocess.run([*compiler, runtime, driver, "-o", BUILD / "runtime_of_torch.so"], check=True)
    shutil.copy(BUILD / "runtime_of_torch.so", last)


def main():
    parser = argparse.ArgumentParser("python tests/stand_in", description=__doc__)
    parser.add_argument("--only", choices=["cupy", "torch"], help="as if the other were missing")
    parser.add_argument("--devices", type=int, default=3)
    parser.add_argument("arguments", nargs="+", help="for Python")
    args = parser.parse_args()
    build()
    path = [HERE / "startup", HERE.parent, *filter(None, [os.getenv("PYTHONPATH")])]
    os.environ.setdefault("STAND_IN_REMEMBER", "0")
    os.environ.update(
        PYTHONPATH=os.pathsep.join(map(str, path)),
        STAND_IN_DEVICES=str(args.devices),
        STAND_IN_ONLY=args.only or "",
        CUPY_CACHE_DIR=str(BUILD / "cupy_cache"),
        CUPY_ACCELERATORS="",  # CUB has a runtime of its own
        CUDA_CACHE_DISABLE="1",  # NVRTC's cache is in the driver
    )
    if (TOOLKIT / "cuda_nvrtc").exists():  # CUDA 12's packages, which CuPy 13 cannot find
        os.environ["LD_LIBRARY_PATH"] = str(TOOLKIT / "cuda_nvrtc" / "lib")
        os.environ["CUDA_PATH"] = str(TOOLKIT / "cuda_runtime")
    os.execv(sys.executable, [sys.executable, *args.arguments])


main()
