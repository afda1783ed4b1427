"""Puts the stand-in under CuPy and torch. Python runs this as it starts, in workers too."""

import ctypes
import mmap
import os
import subprocess
import sys
from importlib.machinery import ExtensionFileLoader, PathFinder

BUILD = os.path.join(sys.prefix, "stand_in")


def redirect(library, runtime):
    """CuPy links the runtime statically, so each of its functions gets a jump to the stand-in's."""
    with open("/proc/self/maps") as maps:
        base = next(int(line.split("-")[0], 16) for line in maps if line.endswith(f"{library}\n"))
    mprotect = ctypes.CDLL(None).mprotect
    mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for line in subprocess.check_output(["nm", "--defined-only", library], text=True).splitlines():
        offset, _, name = line.split()
        if name.startswith("cuda") and hasattr(runtime, name):
            start = base + int(offset, 16)
            access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
            assert mprotect(start - start % mmap.PAGESIZE, 2 * mmap.PAGESIZE, access) == 0
            target = ctypes.cast(getattr(runtime, name), ctypes.c_void_p).value
            jump = b"\x48\xb8" + target.to_bytes(8, "little") + b"\xff\xe0"  # mov rax; jmp rax
            ctypes.memmove(start, jump, len(jump))


class CuPyRuntimeLoader(ExtensionFileLoader):
    @classmethod
    def find_spec(cls, name, path, target=None):
        if name != "cupy_backends.cuda.api.runtime":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        runtime = ctypes.CDLL(os.path.join(BUILD, "runtime_of_cupy.so"))
        redirect(os.path.realpath(self.path), runtime)
        super().exec_module(module)


# Whoever asks for "libcuda.so.1" from now on gets this one.
ctypes.CDLL(os.path.join(BUILD, "libcuda.so.1"))
# torch's calls bind to the first global library that has their names.
ctypes.CDLL(os.path.join(BUILD, "runtime_of_torch.so"), ctypes.RTLD_GLOBAL)
sys.meta_path.insert(0, CuPyRuntimeLoader)
if only := os.environ["STAND_IN_ONLY"]:
    sys.modules["torch" if only == "cupy" else "cupy"] = None
