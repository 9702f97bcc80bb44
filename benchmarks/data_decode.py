"""Our decoder beside Pillow and torchvision on one core: a JPEG to a cropped, flipped uint8 square.

    python benchmarks/data_decode.py [FOLDER ...]

Without folders of JPEGs it uses generated photos. Both sides get the same crops and stop at uint8.
"""

import argparse
import io
import time
from pathlib import Path

import torch
from data_measure import photo
from PIL import Image
from torchvision.transforms import functional

from sharding.images import decode, find_images

CROP = left, top, right, bottom = 0.05, 0.08, 0.95, 0.97  # 80% of the area, the mean in training


def stock(data: bytes, size: int, flip: bool):
    image = Image.open(io.BytesIO(data)).convert("RGB")
    width, height = image.size
    box = (round(v) for v in (top * height, left * width, (bottom - top) * height, (right - left) * width))
    image = functional.resized_crop(image, *box, [size, size])
    return functional.pil_to_tensor(functional.hflip(image) if flip else image)


def ours(data: bytes, size: int, flip: bool):
    return decode(data, size, CROP, flip)


def images_per_second(decoder, images: list[bytes], size: int) -> float:
    start, count = time.process_time(), 0
    while time.process_time() - start < 0.3:
        for number, data in enumerate(images):
            decoder(data, size, number % 2 == 0)
        count += len(images)
    return count / (time.process_time() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    torch.set_num_threads(1)
    inputs = {
        str(folder): [(folder / name).read_bytes() for name in find_images(folder)[:100]]
        for folder in parser.parse_args().folders
    } or {
        f"{width} x {height}": [photo(width, height, seed) for seed in range(4)]
        for width, height in [(256, 256), (640, 480), (1024, 768), (2048, 1536)]
    }
    for name, images in inputs.items():
        for size in 128, 224:
            rounds = [[images_per_second(f, images, size) for f in (stock, ours)] for _ in range(3)]
            theirs, mine = map(max, zip(*rounds, strict=True))
            print(f"{name} to {size}: stock {theirs:5.0f}/s, ours {mine:5.0f}/s, {mine / theirs:.1f} times")


if __name__ == "__main__":
    main()
