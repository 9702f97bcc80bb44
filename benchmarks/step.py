"""What `se` and `cse` add to a step of `fe`, with 9,605 classes and a pool that answers during training.

python -m benchmarks.step --data ../shared/data --work DIR [--images 100000] [key=value ...]

No neighbour is cached. A machine's speed drifts by more than the losses differ, so the three jobs take
turns of one second, and the others are suspended meanwhile, with their pools.
"""

import itertools
import shutil
import signal
import time
from contextlib import suppress

import psutil

from benchmarks import scale

BATCH, FIRST, LAST = 64, 20, 100
"""The steps between the two take five lookups, and metrics are written a step after both."""


class Job:
    def __init__(self, values, run):
        shutil.rmtree(run, ignore_errors=True)
        self.process, self.metrics = scale.start("train", values | {"run.dir": run}), run / "metrics.jsonl"
        self.spent, self.reached = 0.0, {}
        self.tell(signal.SIGSTOP)

    def tell(self, number):
        for process in self.process, *self.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def take_turn(self):
        self.tell(signal.SIGCONT)
        began = time.perf_counter()
        while (elapsed := time.perf_counter() - began) < 1:
            if self.metrics.exists():
                self.reached.setdefault(self.metrics.read_text().count("\n"), self.spent + elapsed)
            time.sleep(0.05)
        assert self.process.poll() is None
        self.tell(signal.SIGSTOP)
        self.spent += time.perf_counter() - began

    def end(self):
        self.tell(signal.SIGCONT)
        self.process.terminate()
        self.process.wait()


def seconds_a_step(values, losses, work):
    for table in values["exposure.cache_dir"].glob("*/neighbours-*"):
        shutil.rmtree(table)
    jobs = [Job(values | {"loss.name": loss}, work / f"run-{loss}") for loss in losses]
    try:
        turns = itertools.cycle(jobs)
        while not all(LAST in job.reached for job in jobs):
            next(turns).take_turn()
    finally:
        for job in jobs:
            job.end()
    return [(job.reached[LAST] - job.reached[FIRST]) / (LAST - FIRST) for job in jobs]


if __name__ == "__main__":
    parser = scale.parser(__doc__, [100_000])
    parser.add_argument("settings", nargs="*", metavar="key=value")
    options = parser.parse_args()
    for count in options.images:
        values = scale.settings(options.data, options.work, count)
        values |= {"exposure.actors": 2, "train.batch_size": BATCH}
        values |= dict(word.split("=", 1) for word in options.settings)
        fe, *others = seconds_a_step(values, ("fe", "se", "cse"), options.work)
        print(f"{count:,} images: fe {fe:.3f} s; se {others[0] / fe - 1:+.1%}, cse {others[1] / fe - 1:+.1%}")
