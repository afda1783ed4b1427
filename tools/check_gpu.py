"""Run the `gpu` tests and the GPU benchmarks on this machine, with this Python, and no network.

It installs nothing, not even towline. It needs towline's dependencies, pytest with pytest-timeout,
NumPy, and CuPy or a CUDA build of torch. Further arguments go to pytest.
"""

import os
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def sees_a_device(library: str) -> bool:
    try:
        module = import_module(library)
        available = bool(module.cuda.is_available())
    except Exception as error:
        print(f"{library} cannot be used: {error}")
        return False
    print(f"{library} {module.__version__} sees {'a' if available else 'no'} CUDA device")
    return available


def link_package(folder: Path) -> None:
    """Lay the sources out as an install would."""
    (package := folder / "towline").mkdir()
    for source in [*(ROOT / "runtime").iterdir(), ROOT / "executors", ROOT / "guards"]:
        (package / source.name).symlink_to(source)


def main() -> int:
    if not [*filter(sees_a_device, ["cupy", "torch"])]:
        sys.exit("Neither CuPy nor torch sees a CUDA device. Without one, run `make test-cuda`.")
    # The other files may import libraries that this machine lacks.
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    files = [path for path in files if re.search(r"\b(real_)?gpus?\b", path.read_text("utf-8"))]
    workers = ["-n", "auto", "--maxprocesses", "8"] if find_spec("xdist") else []
    commands = {
        "tests": ["-m", "pytest", "-q", "-m", "gpu", *workers, *files, *sys.argv[1:]],
        "benchmarks": ["benchmarks/run.py", "gpu/"],
    }
    with tempfile.TemporaryDirectory() as folder:
        link_package(Path(folder))
        path = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))
        env = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
        sys.stdout.flush()
        failed = [
            name
            for name, command in commands.items()
            if subprocess.call([sys.executable, *command], cwd=ROOT, env=env)
        ]
    print(f"Failed: {' and '.join(failed)}." if failed else "The tests and benchmarks passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
