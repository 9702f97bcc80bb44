"""Generated images unlike the web's: faint patches of stripes or rings on noise, named by codes."""

import csv
import itertools

import numpy as np
from PIL import Image

SIDE, RADIUS = 224, 30
CLASSES = {f"W{period}-{angle}": (period, angle) for period, angle in itertools.product((6, 11, 20), (0, 90))}
"""Each one's period in pixels and angle in degrees. Mirroring changes neither."""
CLASSES |= {f"R{period}": (period, None) for period in (6, 11, 20)}


def draw(folder, count, seed):
    """Write images/, labels.csv and classes.txt."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:SIDE, :SIDE]
    (folder / "images").mkdir(parents=True)
    (folder / "classes.txt").write_text("\n".join(CLASSES))
    rows = [("image", "label", "value")]
    for number in range(count):
        pixels = rng.normal(110, 22, (SIDE, SIDE))
        for name in rng.choice(list(CLASSES), rng.integers(1, 4), replace=False):
            (period, angle), (left, top) = CLASSES[name], rng.uniform(RADIUS, SIDE - RADIUS, 2)
            distance = np.hypot(x - left, y - top)
            phase = distance if angle is None else y - top if angle else x - left
            pixels += 30 * np.sin(2 * np.pi * phase / period) * np.exp(-((distance / RADIUS) ** 2))
            rows.append((f"{number}.png", name, 1))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"images/{number}.png")
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
