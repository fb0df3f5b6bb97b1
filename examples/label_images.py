"""Batch inference: decode images in tasks, and label them on a pool of actors at the same time.

Each picture is a bright bar on noise, and the model says which way the bar lies. One file is
damaged, and is skipped and reported. It needs the extra `data`, and Pillow.

    python examples/label_images.py
"""

import io
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import localray as ray

COUNT, SIDE = 200, 32
LABELS = np.array(["lying", "standing"])


def draw_pictures(folder):
    """Returns the right label for each file."""
    random = np.random.default_rng(0)
    truth = {}
    for number in range(COUNT):
        pixels = random.integers(0, 100, (SIDE, SIDE), np.uint8)
        pixels[random.integers(SIDE)] = 255
        is_standing = int(random.integers(2))
        Image.fromarray(pixels.T if is_standing else pixels).save(folder / f"{number}.png")
        truth[f"{number}.png"] = LABELS[is_standing]
    (folder / "damaged.png").write_bytes(b"not a picture")
    return truth


def decode(row):
    pixels = np.asarray(Image.open(io.BytesIO(row["bytes"])), np.float32) / 255
    return {"name": Path(row["path"]).name, "image": pixels}


class Classifier:
    """It is made once in each actor, which is where a real model would load its weights."""

    def __init__(self, labels):
        self.labels = labels

    def __call__(self, batch):
        brightest_row = batch["image"].mean(axis=2).max(axis=1)
        brightest_column = batch["image"].mean(axis=1).max(axis=1)
        choices = (brightest_column > brightest_row).astype(int)
        return {"name": batch["name"], "label": self.labels[choices]}


def main():
    with tempfile.TemporaryDirectory() as folder:
        truth = draw_pictures(Path(folder))
        files = ray.data.read_binary_files(folder, include_paths=True)
        files.context.max_bad_rows = 1
        # With num_gpus=1 here, each actor would have a GPU of its own.
        labelled = files.map(decode).map_batches(
            Classifier, fn_constructor_args=[LABELS], batch_size=32, concurrency=(1, 2)
        )

        answers = {row["name"]: row["label"] for row in labelled.iter_rows()}

    (skipped,) = labelled.bad_inputs()
    assert answers == truth
    assert skipped.value["path"].endswith("damaged.png")
    print(labelled.stats())
    print(f"All {len(answers)} labels are right.")


if __name__ == "__main__":
    main()
