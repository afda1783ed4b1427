"""Runs generated CUDA C on the CPU, to check its indexing and barriers where there is no GPU.

Each thread of a block is a fibre, which runs until its next barrier or shuffle.
"""

import ctypes
import math
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from towline.fusion.execution.caches import CacheState
from towline.fusion.execution.cuda import CUDABackend
from towline.fusion.execution.engine import Engine

SHIM = r"""
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#define __device__
#define __global__
#define __shared__ static
struct Dim { unsigned x, y; } threadIdx, blockIdx, blockDim, gridDim;
static ucontext_t scheduler, fibres[256];
static char stacks[256][32768];
static bool finished[256];
static unsigned me;
static long long mail[256];
static void __syncthreads() { swapcontext(&fibres[me], &scheduler); }
static float __uint_as_float(unsigned u) { float f; memcpy(&f, &u, 4); return f; }
template <class T> T __shfl_xor_sync(unsigned, T value, int gap) {
  memcpy(&mail[me], &value, sizeof value);
  __syncthreads();
  memcpy(&value, &mail[me ^ gap], sizeof value);
  __syncthreads();
  return value;
}
static void** given;
template <class... A> void call(void (*fn)(A...)) {
  int at = 0;
  struct InOrder { InOrder(void (*fn)(A...), A... a) { fn(a...); } };
  InOrder{fn, *(A*)given[at++]...};
}
"""
RUNNER = r"""
static void body() { call(kernel); finished[me] = true; }
extern "C" int run(unsigned gx, unsigned gy, unsigned bx, unsigned by, long shared, void** args) {
  gridDim = {gx, gy}; blockDim = {bx, by}; given = args;
  on_chip = (Pack<double, 4>*)aligned_alloc(32, shared + 64);
  memset(on_chip, 0x5a, shared + 64);
  for (blockIdx.y = 0; blockIdx.y < gy; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < gx; ++blockIdx.x) {
      for (me = 0; me < bx * by; ++me) {
        getcontext(&fibres[me]);
        fibres[me].uc_stack = {stacks[me], 0, sizeof stacks[me]};
        fibres[me].uc_link = &scheduler;
        makecontext(&fibres[me], body, 0);
        finished[me] = false;
      }
      for (bool busy = true; busy;)
        for (busy = false, me = 0; me < bx * by; ++me)
          if (!finished[me]) {
            busy = true; threadIdx = {me % bx, me / bx};
            swapcontext(&scheduler, &fibres[me]);
          }
    }
  int overran = 0;
  for (int i = 0; i < 64; ++i) overran |= ((char*)on_chip)[shared + i] != 0x5a;
  free(on_chip);
  return overran;
}
"""
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-w"]
FLAGS += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # as a GPU would fault


class Emulated(CUDABackend):
    library, constant = np, None

    def __init__(self, sources=None):
        self.sources = [] if sources is None else sources

    def alignment(self, array):
        return math.gcd(array.ctypes.data, 32)

    def compile(self, source, domain):
        self.sources.append(source)
        source = re.sub(r"extern __shared__ (.*) on_chip\[\];", r"static \1* on_chip;", source)
        source = source.replace(
            "alignas(sizeof(T) * N)", "alignas(sizeof(T) * N > 16 ? 16 : sizeof(T) * N)"
        )
        with tempfile.TemporaryDirectory() as folder:
            target = Path(folder, "kernel.so")
            command = ["g++", *FLAGS, "-x", "c++", "-", "-o", target]
            subprocess.run(command, input=SHIM + source + RUNNER, text=True, check=True)
            run = ctypes.CDLL(str(target)).run

        def kernel(grid, block, args, shared_mem):
            assert math.prod(block) <= 256 and shared_mem <= 48 * 1024 - 256
            cells = [np.array(a.ctypes.data if isinstance(a, np.ndarray) else a) for a in args]
            table = (ctypes.c_void_p * len(cells))(*[cell.ctypes.data for cell in cells])
            assert not run(*grid, *block, ctypes.c_long(shared_mem), table), "shared memory overran"

        return kernel


def emulated(fn, sources=None):
    backend = Emulated(sources)
    return Engine(fn, lambda: backend, CacheState())
