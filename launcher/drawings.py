"""Drawn images with known labels, for trying things out."""

import csv
import itertools
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

COLOURS = {"red": (220, 40, 40), "green": (40, 180, 60), "blue": (50, 80, 230), "yellow": (235, 210, 40)}
SHAPES = ("disc", "ring", "triangle", "cross")
CLASSES = [f"{colour} {shape}" for colour, shape in itertools.product(COLOURS, SHAPES)]
SIDE = 96


def draw_set(folder: Path, count: int, seed: int) -> None:
    """Write `count` pictures to `folder`/images, and all that they show to labels.csv and classes.txt."""
    rng = np.random.default_rng(seed)
    (folder / "images").mkdir(parents=True)
    (folder / "classes.txt").write_text("".join(f"{name}\n" for name in CLASSES))
    with (folder / "labels.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["image", "label", "value"])
        for number in range(count):
            shown = rng.choice(CLASSES, rng.integers(1, 4), replace=False)
            _picture(list(shown), rng).save(folder / "images" / f"{number:05}.jpg", quality=90)
            rows.writerows([f"{number:05}.jpg", label, 1] for label in shown)


def _picture(labels: list[str], rng: np.random.Generator) -> Image.Image:
    """Each shape in a quarter of its own, so that none hides another."""
    blotches = rng.integers(90, 160, (4, 4, 3), dtype=np.uint8)
    image = Image.fromarray(blotches).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    for label, quarter in zip(labels, rng.permutation(4), strict=False):
        colour, shape = label.split()
        ink = tuple(np.clip(rng.normal(COLOURS[colour], 15), 0, 255).astype(int))
        x, y = ((np.array(divmod(quarter, 2)) + rng.uniform(0.42, 0.58, 2)) * SIDE / 2).tolist()
        radius = rng.uniform(0.15, 0.21) * SIDE
        if shape == "disc":
            pen.circle((x, y), radius, fill=ink)
        elif shape == "ring":
            pen.circle((x, y), radius, outline=ink, width=5)
        elif shape == "triangle":
            pen.regular_polygon((x, y, radius * 1.15), 3, rng.uniform(0, 120), fill=ink)
        else:
            pen.line([(x - radius, y), (x + radius, y)], ink, 7)
            pen.line([(x, y - radius), (x, y + radius)], ink, 7)
    return image
