import importlib.util
import shutil

import pytest

if not all(map(importlib.util.find_spec, ("llvmlite", "scipy"))):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def always_fused(monkeypatch):
    """A `fuse` that runs kernels however little they gain, and refuses what it cannot trace."""
    from towline import fuse
    from towline.fusion.analysis.gain import Gain

    monkeypatch.setattr(Gain, "is_enough", lambda self, growth: True)
    return lambda fn: fuse(fn, strict=True)


@pytest.fixture(params=["cpu", "emulated CUDA"])
def compiler(request):
    from support.cuda_on_cpu import emulated

    from towline import fuse

    if request.param != "cpu" and not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    return fuse if request.param == "cpu" else emulated
