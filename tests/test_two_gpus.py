from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parent.parent / "examples" / "two_gpus.py"


def test_the_example_shows_the_leak_and_its_cure(script):
    heading, plain, guarded = script(EXAMPLE.read_text()).stdout.splitlines()
    assert heading in ("On two simulated devices:", "On two real devices:")
    assert plain.endswith("LEAKED") and guarded.endswith("right")


@pytest.mark.gpu
def test_it_does_so_with_either_library_alone(script, real_gpus):
    other = {"cupy": "torch", "torch": "cupy"}[real_gpus.name]
    done = script(f"import sys; sys.modules[{other!r}] = None\n{EXAMPLE.read_text()}")
    heading, plain, guarded = done.stdout.splitlines()
    assert heading == "On two real devices:"
    assert plain.endswith("LEAKED") and guarded.endswith("right")
