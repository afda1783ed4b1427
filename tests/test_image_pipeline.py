import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parent.parent / "examples" / "image_pipeline.py"


def test_the_pipeline_matches_a_serial_run_and_saves_a_picture_and_a_trace(tmp_path):
    samples = Path(pytest.importorskip("skimage").__file__).parent / "data"
    for name in ("astronaut.png", "camera.png", "rocket.jpg"):
        shutil.copy(samples / name, tmp_path)
    (tmp_path / "broken.png").write_text("not a picture")
    command = [sys.executable, EXAMPLE, tmp_path, "--out", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True)
    assert "3 pictures" in done.stdout and "skipped: cannot identify image" in done.stdout
    assert "a gain of" in done.stdout
    assert "normalise" in (tmp_path / "out" / "pipeline.svg").read_text()
    trace = json.loads((tmp_path / "out" / "pipeline-trace.json").read_text())
    assert {"decode", "blur", "edges"} <= {event.get("name") for event in trace["traceEvents"]}
