"""How soon a review page opens, and how soon it follows a key, in headless Chromium.

python -m benchmarks.review DATASET --checks 5000 --work DIR
"""

import argparse
import shutil
import time
from pathlib import Path

import numpy as np
import polars as pl
from playwright.sync_api import sync_playwright

from dist_train.inference.tables import write_table
from launcher.commands.review import review
from sharding.dataset import Dataset

# `painted` resolves once a frame with the decoded picture has been drawn.
PAINTED = """window.painted = async () => {
  while (!document.querySelector("#stage img")) await new Promise((next) => setTimeout(next, 5));
  await document.querySelector("#stage img").decode();
  await new Promise((next) => requestAnimationFrame(() => setTimeout(next)));
  return performance.now();
};
window.opened = painted();
addEventListener("keydown", (key) => {
  window.delay = new Promise((next) => setTimeout(next)).then(painted).then((now) => now - key.timeStamp);
});"""
QUIET = ["--disable-gpu", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


def random_audit(dataset, count, path):
    """Each check has an image of its own, as far as there are enough."""
    rng = np.random.default_rng(0)
    images = dataset.names(np.resize(rng.permutation(len(dataset)), count))
    labels = [dataset.classes[at].id for at in rng.integers(len(dataset.classes), size=count)]
    write_table(path, pl.DataFrame({"image": images, "label": labels, "value": None, "probability": 0.1}))


def opened(context, page, what):
    tab = context.new_page()
    tab.goto(page.resolve().as_uri(), timeout=0)
    loaded = tab.evaluate("performance.getEntriesByType('navigation')[0].domComplete")
    print(f"{what}: picture shown after {tab.evaluate('opened'):.0f} ms, file read after {loaded:.0f} ms")
    return tab


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--checks", type=int, default=5000)
    parser.add_argument("--work", type=Path, required=True)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    file, page = args.work / "audit.csv", args.work / "review.html"
    random_audit(Dataset.open(args.data), args.checks, file)
    start = time.process_time()
    review(file, args.data, page, overwrite=True)
    print(f"written in {time.process_time() - start:.1f} s of CPU")
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=QUIET
        ).new_context()
        context.add_init_script(PAINTED)
        context.new_page().wait_for_timeout(2000)  # A person's browser is running already.
        tab, delays = opened(context, page, "first opening"), []
        for key in "ynnsyu" * 30:
            tab.keyboard.press(key)
            delays.append(tab.evaluate("delay"))
        median, most, worst = np.percentile(delays, [50, 95, 100])
        print(f"key to picture: median {median:.0f} ms, 95% within {most:.0f} ms, at worst {worst:.0f} ms")
        tab.locator("nav button").last.click()
        tab.close()
        opened(context, page, "opening again at the last class")


if __name__ == "__main__":
    main()
