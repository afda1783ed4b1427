from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples" / "two_gpus.py"


def test_the_example_shows_the_leak_and_its_cure(script):
    heading, plain, guarded = script(EXAMPLE.read_text()).stdout.splitlines()
    assert heading in ("On two simulated devices:", "On two real devices:")
    assert plain.endswith("LEAKED") and guarded.endswith("right")
