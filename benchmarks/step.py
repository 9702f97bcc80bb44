"""What `se` and `cse` add to a step of `fe`, with 9,605 classes and a pool that answers during training.

python -m benchmarks.step --data ../shared/data --work DIR [--images 100000] [key=value ...]

After a warm-up, each loss trains for one lookup's worth of images, with no neighbour cached. The losses
take turns, and each one's best round counts, because a machine's speed drifts by more than they differ.
"""

import json
import shutil
import signal
import time

from benchmarks import scale
from dist_train.exposure.neighbours import GROUP

BATCH = 64
WARM_UP, STEPS, ROUNDS = 4, GROUP // BATCH, 3


def seconds_a_step(values, run):
    shutil.rmtree(run, ignore_errors=True)
    for table in values["exposure.cache_dir"].glob("*/neighbours-*"):
        shutil.rmtree(table)
    job, metrics = scale.start("train", values | {"run.dir": run}), run / "metrics.jsonl"
    while not metrics.exists() or metrics.read_text().count("\n") < WARM_UP + STEPS:
        assert job.poll() is None
        time.sleep(0.5)
    job.send_signal(signal.SIGTERM)
    job.wait()
    rows = list(map(json.loads, metrics.read_text().splitlines()))[WARM_UP : WARM_UP + STEPS]
    return sum(row["seconds"] for row in rows) / len(rows)


if __name__ == "__main__":
    parser = scale.parser(__doc__, [100_000])
    parser.add_argument("settings", nargs="*", metavar="key=value")
    options = parser.parse_args()
    for count in options.images:
        values = scale.settings(options.data, options.work, count)
        values |= {"exposure.actors": 2, "train.batch_size": BATCH}
        values |= dict(word.split("=", 1) for word in options.settings)
        losses = [values | {"loss.name": loss} for loss in ("fe", "se", "cse")]
        rounds = [[seconds_a_step(each, options.work / "run") for each in losses] for _ in range(ROUNDS)]
        fe, *others = map(min, zip(*rounds, strict=True))
        print(f"{count:,} images: fe {fe:.3f} s; se {others[0] / fe - 1:+.1%}, cse {others[1] / fe - 1:+.1%}")
