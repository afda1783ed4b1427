"""Say what each picture in a folder shows, with a pipeline and a pretrained ResNet-50.

python examples/classify_pictures.py [FOLDER] [--model NAME]

Without a folder it uses the pictures that come with scikit-image. The model (100 MB) is downloaded
the first time. It needs Pillow, torch and transformers.
"""

import argparse
import importlib.util
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from tqdm import tqdm

import towline

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= {".jp2", ".ppm", ".pgm", ".ico", ".heic"}  # Pillow needs a plugin for the last
FORMATS = sorted({kind for s, kind in Image.registered_extensions().items() if s in SUFFIXES})
Image.MAX_IMAGE_PIXELS = 300_000_000  # some phones take 200 million
RESIZED, SIDE = 256, 224  # as ImageNet's models were trained
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Picture(NamedTuple):
    path: Path
    pixels: np.ndarray


def files_in(folder):
    """At any depth. Hidden files are the system's, such as macOS's `._IMG_0001.JPG`.

    A link to a folder is not followed, and one that leads nowhere is listed, to be reported.
    """
    return sorted(
        path
        for path in folder.rglob("*")
        if (path.is_file() or not path.exists())
        and not any(part[0] == "." for part in path.relative_to(folder).parts)
    )


def decode(path):
    """The middle of a picture, as a viewer would show it."""
    with Image.open(path, formats=FORMATS) as image:
        image.draft(None, (RESIZED, RESIZED))  # a large JPEG is decoded at a fraction of its size
        image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # more than 8 bits, which `convert` would cut off at 255
        levels = np.nan_to_num(np.asarray(image, np.float32)).clip(0)
        image = Image.fromarray((levels / (levels.max() or 1) * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    (width, height), half = image.size, min(image.size) * SIDE / RESIZED / 2
    middle = width / 2 - half, height / 2 - half, width / 2 + half, height / 2 + half
    image = image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BICUBIC, middle)
    return Picture(path, np.asarray(image))


def classify(model, pictures):
    import torch

    pixels = torch.from_numpy(np.stack([each.pixels for each in pictures])).to(model.device) / 255
    pixels = (pixels - pixels.new_tensor(MEAN)) / pixels.new_tensor(DEVIATION)
    chances, classes = model(pixels.permute(0, 3, 1, 2)).logits.softmax(1).max(1)
    labels = [model.config.id2label[index].partition(",")[0] for index in classes.tolist()]
    return list(zip([each.path for each in pictures], labels, chances.tolist(), strict=True))


def main(folder, paths, model_name):
    import torch
    from transformers import AutoModelForImageClassification

    try:
        model = AutoModelForImageClassification.from_pretrained(model_name)
    except (OSError, ValueError) as error:
        sys.exit(f"The model {model_name!r} cannot be loaded: {error}")
    model = model.to("cuda" if torch.cuda.is_available() else "cpu")
    results, failed, bar = [], {}, tqdm(total=len(paths), unit="file")

    def skip(path, error):
        failed[path] = error
        bar.update()

    def shown(path):
        name = str(path.relative_to(folder))
        return name if name.isprintable() else repr(name)

    with torch.inference_mode():  # which goes with the stages to their threads
        labelled = (
            towline.stream(decode, paths, on_error=skip)
            .batch(16)
            .map(partial(classify, model), concurrency=1)  # torch uses all the cores itself
            .unbatch()
        )
    with bar, labelled:
        for result in labelled:
            results.append(result)
            bar.update()

    for path, label, chance in results:
        print(f"{chance:4.0%}  {label:<24}  {shown(path)}")
    corrupt = sorted(path for path in failed if path.suffix.lower() in SUFFIXES)
    others = len(failed) - len(corrupt)
    print(f"\nClassified: {len(results)}. Not pictures: {others}. Unreadable: {len(corrupt)}.")
    for path in corrupt:
        is_unknown = isinstance(failed[path], UnidentifiedImageError)
        reason = "damaged, or of a kind that Pillow cannot read" if is_unknown else failed[path]
        print(f"  {shown(path)}: {reason}")
    print(f"\n{labelled.report()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--model", default="microsoft/resnet-50", help="a hub's name, or a folder")
    args = parser.parse_args()
    if args.folder is None and (skimage := importlib.util.find_spec("skimage")):
        args.folder = Path(skimage.origin).parent / "data"
    if args.folder is None or not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder" if args.folder else "name a folder")
    if not (found := files_in(args.folder)):
        parser.error(f"there are no files in {args.folder}")
    sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal cannot show
    main(args.folder, found, args.model)
