"""mAP at 40,000 images × 9,605 classes with 1% known, beside scikit-learn class by class.

python -m benchmarks.scoring

Both start from the verified entries alone, in the order of their images.
"""

import time

import numpy as np
from sklearn.metrics import average_precision_score

from dist_train.evaluation.metrics import class_precisions

IMAGES, CLASSES = 40_000, 9_605


def scikit_learn(classes, scores, present, count):
    order = np.argsort(classes, kind="stable")
    groups = np.split(order, np.cumsum(np.bincount(classes, minlength=count))[:-1])
    return np.array([average_precision_score(present[own], scores[own]) for own in groups])


def main():
    rng = np.random.default_rng(0)
    classes = rng.integers(CLASSES, size=IMAGES * CLASSES // 100, dtype=np.int32)
    present = rng.random(len(classes)) < 0.4
    scores = rng.normal(present, 1).astype(np.float32)
    seconds, results = [], []
    for function in (class_precisions, scikit_learn):
        start = time.perf_counter()
        results.append(function(classes, scores, present, CLASSES))
        seconds.append(time.perf_counter() - start)
    np.testing.assert_allclose(*results)
    print(f"ours {seconds[0]:.2f} s, scikit-learn {seconds[1]:.2f} s: {seconds[1] / seconds[0]:.1f} times")


if __name__ == "__main__":
    main()
