"""The example that classifies pictures, with its real model."""

import importlib.util
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

np, skimage = pytest.importorskip("numpy"), pytest.importorskip("skimage")
Image = pytest.importorskip("PIL.Image")
EXAMPLE = Path(__file__).parent.parent / "examples" / "classify_pictures.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One cup of coffee in each of the ways that people have pictures, and other files."""
    folder = tmp_path_factory.mktemp("pictures")
    cup = Image.open(Path(skimage.__file__).parent / "data" / "coffee.png")
    cup.save(folder / "IMG_0001.JPG", quality=95)
    cup.convert("CMYK").save(folder / "cmyk.jpeg", quality=95)
    cup.save(folder / "no suffix é", "PNG")
    (exif := Image.Exif())[0x0112] = 6  # the camera was held upright
    (folder / "trip").mkdir()
    cup.rotate(90, expand=True).save(folder / "trip" / "rotated.jpg", exif=exif, quality=95)
    cup.convert("RGBA").save(folder / "opaque.png")
    cup.convert("L").save(folder / "grey.png")
    Image.fromarray(np.asarray(cup.convert("L"), np.uint16) * 257).save(folder / "grey16.png")
    Image.fromarray(np.asarray(cup.convert("L"), np.float32) / 255).save(folder / "float.tif")
    Image.new("RGBA", (40, 1), (255, 0, 0, 0)).save(folder / "clear.png")
    (folder / "cut.jpg").write_bytes((folder / "IMG_0001.JPG").read_bytes()[:9000])
    (folder / "empty.png").touch()
    (folder / "cars.txt").write_text("BMW, which starts as a bitmap does")
    (folder / "moved.jpg").symlink_to("nowhere")
    (folder / "._IMG_0001.JPG").write_bytes(b"\0\5\26\7")
    return folder


def test_each_kind_of_file_gives_the_pixels_that_a_viewer_shows(folder):
    decode = runpy.run_path(str(EXAMPLE))["decode"]

    def difference(name, other):
        return np.abs(
            decode(folder / name).pixels - decode(folder / other).pixels.astype(int)
        ).mean()

    for name in "IMG_0001.JPG", "cmyk.jpeg", "trip/rotated.jpg", "opaque.png":
        assert difference(name, "no suffix é") < 2, name
    assert difference("grey16.png", "grey.png") == difference("float.tif", "grey.png") == 0
    assert decode(folder / "clear.png").pixels.min() == 255


@pytest.mark.timeout(300)  # the first run downloads the model
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_it_labels_the_pictures_lists_the_corrupt_ones_and_reports(folder):
    command = [sys.executable, EXAMPLE, folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    labels = {
        name: label for label, name in re.findall(r"^ *\d+%  (.+?)  +(.+)", done.stdout, re.M)
    }
    assert len(labels) == 9
    for name in "IMG_0001.JPG", "cmyk.jpeg", "trip/rotated.jpg", "no suffix é", "opaque.png":
        assert labels[name] == "espresso"
    assert "Classified: 9. Not pictures: 1. Unreadable: 3." in done.stdout
    assert "cut.jpg: image file is truncated" in done.stdout and "empty.png: damaged" in done.stdout
    assert re.search(r"^classify +thread +1 +1 +0 ", done.stdout, re.M)
    assert "13/13" in done.stderr
