"""Kill random processes of one run, again and again, and compare its end with an unbroken run's.

    python -m benchmarks.soak [--job default] [--kills 100] [--ranks 2] [key=value ...]

Every kill is a SIGKILL, to a rank, a loader, a pool actor or a process of Ray itself. Whenever the job has
ended, the same settings start it again. Ranks are forked from a process that has imported torch.
The data set comes from a server on loopback that has outages, and reads of checkpoints and caches fail.
"""

import argparse
import errno
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import psutil
import timm
import torch
from safetensors.torch import save_file

from dist_train.runtime import files
from launcher.cluster import local
from launcher.drawings import draw_set
from sharding.errors import MISTAKE
from sharding.importers.csv import shard_csv
from sharding.masks import mask
from tests.support import tiny_siglip
from tests.support.forked import Ranks, gone, steps_logged, until
from tests.support.plants import ask_for_each_batch, same_bits

IMAGES, BATCH = 1500, 16
STEPS_A_KILL = 10
"""The run's length. It gains fewer steps than this between two kills."""
EARLY_SHARE = 0.3
"""Of the starts, these are hit within their first seconds, wherever they are."""
OUTAGE_SHARE, LONGEST_OUTAGE = 0.2, 12
"""An outage of up to so many seconds begins with this share of the kills."""
STALE_SHARE = 0.2
"""Of the attempts to open a checkpoint or a cached array, these fail."""


class Store(BaseHTTPRequestHandler):
    """Files with ranges. Until `server.back_at`, it throttles, fails or hangs up."""

    def do_GET(self):
        if time.monotonic() < self.server.back_at:
            self.server.refused += 1
            if status := random.choice([429, 503, None]):
                self.send_error(status)
            return
        body, span = (self.server.root / self.path.lstrip("/")).read_bytes(), self.headers.get("Range")
        if span:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            body = body[first : last + 1]
        with suppress(ConnectionError):
            self.send_response(206 if span else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        """Keep the output to the kills."""


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        server.root, server.back_at, server.refused = folder, 0, 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def plant_read_errors(rank):
    def open_or_fail(real, *arguments, **options):
        if random.SystemRandom().random() < STALE_SHARE:
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(*arguments, **options)

    ask_for_each_batch(rank)
    files.safe_open = partial(open_or_fail, files.safe_open)
    np.load = partial(open_or_fail, np.load)


def default_job(folder):
    """The default recipe, on a tiny SigLIP: tokens, regions, names, the teacher and the calibration."""
    sizes = dict.fromkeys(["data.image_size", "exposure.image_size"], 64)
    return dict.fromkeys(["model.name", "exposure.backbone"], tiny_siglip.write(folder)) | sizes


def pool_job(folder):
    """A tiny ResNet under `se`: images in every epoch, BatchNorm, neighbours and the pool."""
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet").state_dict(), folder / "backbone.safetensors")
    return {
        "data.image_size": 32,
        "model.name": "test_resnet",
        "model.pretrained": False,
        "loss.name": "se",
        "exposure.backbone": "test_resnet",
        "exposure.weights": folder / "backbone.safetensors",
        "exposure.image_size": 32,
        "exposure.actors": 2,
    }


JOBS = {"default": default_job, "pool": pool_job}


def prepare(folder, job, kills):
    draw_set(folder / "drawn", IMAGES, 0)
    shard_csv(folder / "drawn/images", folder / "drawn/labels.csv", folder / "full", None, True)
    mask(folder / "full", folder / "partial", "paper", keep=0.5)
    settings = JOBS[job](folder) | {
        "data.train": folder / "partial",
        "data.workers": 1,
        "engine.device": "cpu",
        "train.batch_size": BATCH,
        "train.epochs": 1 + kills * STEPS_A_KILL * BATCH // IMAGES,
        "checkpoint.every_steps": 2,
    }
    return [f"{key}={value}" for key, value in settings.items()]


def processes_by_kind(ranks):
    kinds = defaultdict(list)
    for rank in range(len(ranks.processes)):
        with suppress(psutil.Error):
            first, *others = ranks.family(rank)
            kinds["rank"].append(first)
            for process in others:
                if process.status() != psutil.STATUS_ZOMBIE:
                    forked, actor = process.cmdline() == first.cmdline(), "SliceActor" in process.name()
                    kinds["loader" if forked else "actor" if actor else "ray"].append(process)
    return kinds


def advance(ranks, run, steps):
    """Wait until the job has logged so many more steps, or has ended as it would under our launcher."""
    goal = steps_logged(run) + steps

    def statuses():
        return [process.exitcode for process in ranks.processes]

    until(lambda: steps_logged(run) >= goal or set(statuses()) != {None}, ranks.output)
    if set(statuses()) != {None}:
        local.wait(statuses, lambda message: None)
        ranks.kill()


def torment(words, count, run, kills, probability, store):
    """Returns the kills by kind of process, and the number of starts."""
    killed, starts, seen = Counter(), 0, set()
    while killed.total() < kills:
        ranks, starts = Ranks(words, count, plant_read_errors), starts + 1
        try:
            if starts <= 3 or probability.random() < EARLY_SHARE:
                time.sleep(probability.uniform(0, 3))
            else:
                advance(ranks, run, probability.randint(1, 4))
            while ranks.running() and killed.total() < kills:
                time.sleep(probability.uniform(0, 0.1))
                if kinds := processes_by_kind(ranks):
                    seen.update(*kinds.values())
                    kind = probability.choice(sorted(kinds))
                    with suppress(psutil.NoSuchProcess):
                        probability.choice(kinds[kind]).kill()
                        killed[kind] += 1
                        print(f"kill {killed.total()}: {kind}, after step {steps_logged(run)}", flush=True)
                if probability.random() < OUTAGE_SHARE:
                    store.back_at = time.monotonic() + probability.uniform(0, LONGEST_OUTAGE)
                advance(ranks, run, 4)
        finally:
            ranks.kill()
        if MISTAKE in ranks.wait():
            sys.exit(f"A kill was reported as a mistake:\n{ranks.output()}")
        if (run / "model.safetensors").exists() and killed.total() < kills:
            sys.exit(f"The run has finished after only {killed.total()} kills. Raise train.epochs.")
    gone(seen)
    return killed, starts


def losses(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row["loss"]) for row in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--job", choices=JOBS, default="default")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="soak-") as name, serving(Path(name)) as store:
        folder = Path(name)
        common = prepare(folder, options.job, options.kills) + options.settings
        broken, unbroken = (
            [*common, f"run.dir={folder / run}", f"exposure.cache_dir={folder / run}-cache"]
            for run in ("broken", "unbroken")
        )
        broken += [
            f"data.train=http://127.0.0.1:{store.server_port}/partial",
            f"data.cache_dir={folder}/tables",
        ]
        broken += ["data.cache_gb=1e-9"]  # It keeps no image, so every epoch needs the server.
        killed, starts = torment(
            broken, options.ranks, folder / "broken", options.kills, random.Random(options.seed), store
        )
        assert not list(folder.glob("broken/checkpoints/*.damaged"))
        for words in (broken, unbroken):
            Ranks([*words, "checkpoint.every_steps="], options.ranks).finish(patience=3600)
        assert same_bits(folder / "broken", folder / "unbroken")
        assert losses(folder / "broken") == losses(folder / "unbroken")
        kinds = ", ".join(f"{count} {kind}" for kind, count in killed.most_common())
        print(
            f"{killed.total()} kills ({kinds}) and {store.refused} refused requests in {starts} starts "
            f"over {steps_logged(folder / 'broken')} steps: "
            "every weight and every step's loss equal the unbroken run's, bit for bit."
        )


if __name__ == "__main__":
    main()
