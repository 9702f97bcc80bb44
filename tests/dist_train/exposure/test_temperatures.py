import math

import numpy as np
import pytest

from dist_train.config.schema import ExposureConfig
from dist_train.exposure.neighbours.index import IndexSlice
from dist_train.exposure.prototypes import class_sums, prototypes_from
from dist_train.exposure.temperatures import Temperatures
from sharding.labels import LabelTable


def slow_temperature(vectors, labels, x, c, k, metric, beta, gamma, use_labels, use_images):
    def distance(a, b):
        a, b = a / np.linalg.norm(a), b / np.linalg.norm(b)
        return min(max(1 - a @ b if metric == "cosine" else np.linalg.norm(a - b), 0), 1)

    def between_classes(a, b):
        positives = [vectors[labels[:, one] == 1] for one in (a, b)]
        return distance(*(some.mean(0) for some in positives)) if all(map(len, positives)) else 1

    others = sorted((i for i in range(len(vectors)) if i != x), key=lambda i: -vectors[i] @ vectors[x])[:k]
    d = {}
    for sign in (1, -1):
        by_label = [between_classes(c, known) for known in np.flatnonzero(labels[x] == sign)]
        by_image = [distance(vectors[x], vectors[i]) for i in others if labels[i, c] == sign]
        d[sign] = min([1, *by_label * use_labels, *by_image * use_images])
    return math.exp(beta * (1 - d[1])) + gamma if d[1] < d[-1] else -math.exp(beta * (1 - d[-1])) + gamma


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize(("use_labels", "use_images"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("images", [3, 40])
def test_temperatures_follow_the_formulas(make_embeddings, device, metric, use_labels, use_images, images):
    rng = np.random.default_rng(images)
    space = make_embeddings(rng.normal(0.4, 1, (images, 6)), device=device)
    dense = rng.choice([1, -1, 0], (images, 9), p=[0.15, 0.15, 0.7]).astype(np.int8)
    dense[:, 0] = np.minimum(dense[:, 0], 0)  # A class without a prototype.
    dense[1] = 0  # An image without labels.
    labels, ids = LabelTable.from_dense(dense), np.arange(images)
    index = IndexSlice(space.folder, range(images), ExposureConfig(k=5, centre=False), device)
    prototypes = prototypes_from(class_sums(space, labels)) if use_labels else None

    found = Temperatures(labels, prototypes, metric, 4.0, 0.3, device)(
        ids, index.lookup(ids, space.stored[ids]) if use_images else None
    )

    vectors = space.vectors(ids).double().cpu().numpy()
    for x, c in zip(*np.nonzero(dense == 0), strict=True):
        expected = slow_temperature(vectors, dense, x, c, 5, metric, 4.0, 0.3, use_labels, use_images)
        assert found[x, c].item() == pytest.approx(expected, rel=3e-3)
