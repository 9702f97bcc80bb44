import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dist_train.config import ExposureConfig
from dist_train.exposure import search
from dist_train.exposure.index import MISSING, Slice, merge
from sharding.order import share


def lookup(space, ids, k, backend, slices=1):
    config = ExposureConfig(k=k, centre=space.centre, search=backend)
    parts = [share(range(len(space)), number, slices) for number in range(slices)]
    answers = [
        Slice(space.folder, rows, config, space.device).lookup(ids, space.stored[ids]) for rows in parts
    ]
    return merge(answers, k)


def slow_neighbours(space, image, k):
    vectors = space.vectors(np.arange(len(space)))
    similarities = (vectors * vectors[image]).sum(1).tolist()
    others = sorted((other for other in range(len(space)) if other != image), key=lambda o: -similarities[o])
    return (others + [MISSING] * k)[:k]


@given(
    count=st.integers(1, 400),
    k=st.integers(1, 25),
    slices=st.integers(1, 5),
    backend=st.sampled_from(["faiss", "torch"]),
    centre=st.booleans(),
)
def test_neighbours_are_exact_for_any_back_end_and_cut(
    make_space, clustered, count, k, slices, backend, centre
):
    space = make_space(clustered(count, seed=count), centre)
    ids = np.arange(0, count, 7)
    found = lookup(space, ids, k, backend, min(slices, count))
    assert found.ids.tolist() == [slow_neighbours(space, image, k) for image in ids]
    assert np.array_equal(found.ids == MISSING, np.isneginf(found.similarities))


def test_an_answer_does_not_depend_on_the_other_queries(make_space, clustered):
    space = make_space(clustered(3000, 96))
    together = lookup(space, np.arange(600), 10, "torch")
    alone = lookup(space, np.array([417]), 10, "faiss", slices=3)
    assert np.array_equal(together.ids[417], alone.ids[0])
    assert np.array_equal(together.similarities[417], alone.similarities[0])


def test_products_agree_with_faiss_over_several_blocks(make_space, device):
    space = make_space(np.random.default_rng(0).normal(size=(70_001, 24)), device=device)
    ids = np.arange(0, 70_001, 100)
    assert np.array_equal(lookup(space, ids, 10, "torch").ids, lookup(space, ids, 10, "faiss").ids)


def test_auto_is_faiss_for_small_slices():
    assert isinstance(search.create("auto", torch.eye(4), 16), search.FaissSearch)


@pytest.mark.parametrize("imports", ["faiss, torch", "torch, faiss"])
def test_faiss_and_torch_work_in_either_import_order(imports):
    code = f"""
import {imports}
from dist_train.exposure.search import FaissSearch
print(FaissSearch(torch.eye(64), 16)(torch.eye(64), 1)[1].flatten().tolist() == list(range(64)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"
