import itertools

import numpy as np
import pytest
import torch

from dist_train.exposure.embeddings import EMBEDDINGS, MEAN, Embeddings


@pytest.fixture(scope="session")
def make_embeddings(tmp_path_factory):
    """Stores [N, D] embeddings as the embedding stage does."""
    root, numbers = tmp_path_factory.mktemp("spaces"), itertools.count()

    def make(embeddings, centre=False, device=None):
        folder = root / str(next(numbers))
        folder.mkdir()
        stored = np.asarray(embeddings, np.float16)
        np.save(folder / EMBEDDINGS, stored)
        np.save(folder / MEAN, stored.mean(0, dtype=np.float64).astype(np.float32))
        return Embeddings(folder, centre, device or torch.device("cpu"))

    return make


@pytest.fixture(scope="session")
def clustered():
    """Embeddings in tight clusters, with exact copies among them, as in real data."""

    def make(count, width=32, seed=0):
        rng = np.random.default_rng(seed)
        embeddings = rng.normal(size=(8, width))[rng.integers(8, size=count)]
        embeddings += 0.3 * rng.normal(size=embeddings.shape)
        embeddings[rng.integers(count, size=count // 5)] = embeddings[0]
        return embeddings

    return make
