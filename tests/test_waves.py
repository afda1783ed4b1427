import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parent.parent / "examples" / "waves.py"


def test_the_simulations_agree_and_the_wave_passes_the_slits(tmp_path):
    pytest.importorskip("llvmlite")
    image = pytest.importorskip("PIL.Image")
    command = [sys.executable, EXAMPLE, "--size", "96", "--steps", "150", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True)
    assert all(part in done.stdout for part in ("the same heights", "NumPy: ", "fused: "))
    with image.open(tmp_path / "waves.png") as picture:
        beyond_the_wall = picture.crop((20, 0, 96, 96))
        assert picture.size == (96, 96) and len(beyond_the_wall.getcolors(9999)) > 50
