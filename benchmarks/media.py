"""The accuracy figures of docs/media.md. They do not depend on load.

    python -m benchmarks.media --mnist MNIST --klettres /usr/share/klettres

MNIST is a folder with train.npz and test.npz, which hold `image`, `label` and `writer`.
KLettres' recordings are in Debian's package klettres-data.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import beamfed as bf

# The English folders have whole words. The others have syllables such as ba, be and bi.
SYLLABLES = "*/syllab/?[aeiou].ogg"
ROUNDS = {"linear": 100, "mlp": 100, "lstm": 100, "cnn": 20}


def write_pictures(arrays: Path, folder: Path) -> Path:
    with np.load(arrays) as saved:
        rows = zip(saved["image"], saved["label"], saved["writer"], strict=True)
        for number, (image, label, writer) in enumerate(rows):
            (place := folder / str(writer) / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(place / f"{number:05}.png")
    return folder


def pictures(mnist: Path, scratch: Path) -> None:
    arrays = [mnist / f"{name}.npz" for name in ("train", "test")]
    folders = [write_pictures(file, scratch / file.stem) for file in arrays]
    sources = {
        "NPZ": [bf.load(file, client="writer", label="label") for file in arrays],
        "PNG": [bf.load(folder, path="{client}/{label}/*.png") for folder in folders],
    }
    for name, (data, test) in sources.items():
        run = bf.train(bf.fedavg(bf.models.mlp()), data, test=test, out=scratch / name)
        print(f"MNIST as {name}: {run.history[-1]['test/accuracy']:.4f}")


def sound(klettres: Path, scratch: Path) -> None:
    for file in klettres.glob(SYLLABLES):
        if not (language := file.parts[-3]).startswith("en"):
            (scratch / "vowels" / language).mkdir(parents=True, exist_ok=True)
            (scratch / "vowels" / language / file.name).symlink_to(file.resolve())
    data = bf.load(scratch / "vowels", path="{client}/?{label}.ogg")
    for name, rounds in ROUNDS.items():
        algorithm = bf.fedavg(getattr(bf.models, name)())
        last = bf.train(algorithm, data, rounds=rounds, out=scratch / name).history[-1]
        print(f"Vowels, {name}: {last['test/accuracy']:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path)
    parser.add_argument("--klettres", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.mnist:
            pictures(args.mnist, Path(scratch))
        if args.klettres:
            sound(args.klettres, Path(scratch))


if __name__ == "__main__":
    main()
