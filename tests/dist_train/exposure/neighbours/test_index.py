import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dist_train.config.schema import ExposureConfig
from dist_train.exposure.neighbours import ivf, quantiser, search
from dist_train.exposure.neighbours.index import MISSING, IndexSlice, merge
from sharding.order import split_range

NUMBERS = {
    "int8": quantiser.integers,
    "float16": lambda width: quantiser.floats(torch.float16),
    "float32": lambda width: quantiser.floats(torch.float32),
}


def lookup(space, ids, k, backend, slices=1, cut=None):
    config = ExposureConfig(k=k, centre=space.centre, search=backend)
    parts = [split_range(range(len(space)), number, slices) for number in range(slices)]
    answers = [
        IndexSlice(space.folder, rows, config, space.device, cut).lookup(ids, space.stored[ids])
        for rows in parts
    ]
    return merge(answers, k)


def slow_neighbours(space, image, k):
    centred = torch.tensor(space.stored).float() - space.origin
    query = space.vectors(np.array([image]))
    similarities = ((centred * query).sum(1) / centred.norm(dim=1)).tolist()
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
    make_embeddings, clustered, count, k, slices, backend, centre
):
    space = make_embeddings(clustered(count, seed=count), centre)
    ids = np.arange(0, count, 7)
    found = lookup(space, ids, k, backend, min(slices, count))
    assert found.ids.tolist() == [slow_neighbours(space, image, k) for image in ids]
    assert np.array_equal(found.ids == MISSING, np.isneginf(found.similarities))


def test_an_answer_does_not_depend_on_the_other_queries(make_embeddings, clustered):
    space = make_embeddings(clustered(3000, 96))
    together = lookup(space, np.arange(600), 10, "torch")
    alone = lookup(space, np.array([417]), 10, "faiss", slices=3)
    assert np.array_equal(together.ids[417], alone.ids[0])
    assert np.array_equal(together.similarities[417], alone.similarities[0])


def test_products_agree_with_faiss_over_several_blocks(make_embeddings, device):
    space = make_embeddings(np.random.default_rng(0).normal(size=(140_001, 24)), device=device)
    ids = np.arange(0, 140_001, 200)
    assert np.array_equal(lookup(space, ids, 10, "torch").ids, lookup(space, ids, 10, "faiss").ids)


@pytest.mark.parametrize("width", [3, 64, 512, 2048])
@pytest.mark.parametrize("kind", ["normal", "one-hot", "one large number", "alike"])
@pytest.mark.parametrize("kept_as", NUMBERS)
def test_products_are_within_their_tolerance(kept_as, kind, width):
    noise = torch.randn(300, width, generator=torch.Generator().manual_seed(1))
    vectors = {
        "normal": noise,
        "one-hot": torch.eye(width)[noise.argmax(1)],
        "one large number": noise.abs() + 300 * torch.eye(width)[0],
        "alike": noise / 100 + 1,
    }[kind]
    vectors = torch.nn.functional.normalize(vectors)
    products = search.ProductSearch(vectors, NUMBERS[kept_as](width))
    scores, rows = products(vectors, len(vectors))
    assert (scores - (vectors @ vectors.T).gather(1, rows)).abs().max() <= products.tolerance


@given(
    count=st.integers(2, 1500),
    k=st.integers(1, 25),
    slices=st.integers(1, 4),
    probes=st.integers(1, 6),
    backend=st.sampled_from(["auto", "faiss"]),
)
def test_cells_give_the_nearest_of_the_probed_images_for_any_cut(
    make_embeddings, clustered, count, k, slices, probes, backend
):
    space = make_embeddings(clustered(count, seed=count), True)
    cut = ivf.fit(space, k, 0.9)
    cut = cut._replace(probes=min(probes, len(cut.centroids)))
    cut.save(space.folder / "cells")
    ids, vectors = np.arange(0, count, 97), space.vectors(np.arange(count))
    homes = cut.nearest(vectors.half(), 1)[:, 0].tolist()
    found = lookup(space, ids, k, backend, min(slices, count), space.folder / "cells")
    for image, answer in zip(ids, found.ids.tolist(), strict=True):
        probed = cut.nearest(vectors[image, None], cut.probes)[0].tolist()
        inside = [other for other in slow_neighbours(space, image, count - 1) if homes[other] in probed]
        assert answer == (inside + [MISSING] * k)[:k]


@pytest.mark.parametrize("probed", [False, True])
def test_all_kinds_of_number_give_the_same_neighbours(make_embeddings, clustered, monkeypatch, probed):
    space, ids, answers = make_embeddings(clustered(3000, 96), True), np.arange(0, 3000, 9), []
    cut = space.folder / "cells" if probed else None
    ivf.fit(space, 10, 0.9).save(space.folder / "cells")
    for kind in NUMBERS.values():
        monkeypatch.setattr(search, "narrowest", lambda device, width, kind=kind: kind(width))
        answers.append(lookup(space, ids, 10, "torch", 2, cut).ids.tolist())
    assert answers[0] == answers[1] == answers[2]


@pytest.mark.parametrize("width", [6, 24])
def test_the_probes_reach_the_recall_on_easy_and_hard_embeddings(make_embeddings, width):
    space = make_embeddings(np.random.default_rng(0).normal(size=(20_000, width)))
    cut = ivf.fit(space, 10, 0.95)
    cut.save(space.folder / "cells")
    ids = np.arange(0, 20_000, 10)
    exact, found = (lookup(space, ids, 10, "torch", cut=path).ids for path in (None, space.folder / "cells"))
    assert 0.95 <= (exact[:, :, None] == found[:, None]).any(2).mean() < 0.99
    assert cut.probes < len(cut.centroids) / 2


def test_auto_is_faiss_for_small_slices():
    assert isinstance(search.create("auto", torch.eye(4), 16), search.FaissSearch)


def test_asking_for_faiss_gives_faiss_with_clusters_too():
    assert isinstance(search.create("faiss", torch.eye(4), 16, ivf.IVF(torch.eye(4), 2)), search.FaissSearch)


@pytest.mark.gpu
def test_a_gpu_searches_a_wide_slice_in_a_gigabyte():
    vectors = torch.nn.functional.normalize(torch.randn(1_000_001, 2048, dtype=torch.float16, device="cuda"))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _, rows = search.create("torch", vectors, 256)(vectors[-2048:].float(), 32)
    assert torch.cuda.max_memory_allocated() - before < 1 << 30
    assert rows[:, 0].tolist() == list(range(len(vectors))[-2048:])


@pytest.mark.gpu
def test_faiss_on_a_gpu_gives_the_same_neighbours(make_embeddings, clustered):
    if not pytest.importorskip("faiss").get_num_gpus():
        pytest.skip("needs faiss-gpu")
    space, ids = (
        make_embeddings(clustered(30_000, 96), device=torch.device("cuda", 0)),
        np.arange(0, 30_000, 9),
    )
    found = [lookup(space, ids, 10, backend).ids.tolist() for backend in ("faiss", "torch", "auto")]
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("imports", ["faiss, torch", "torch, faiss"])
def test_faiss_and_torch_work_in_either_import_order(imports):
    code = f"""
import {imports}
from dist_train.exposure.neighbours.search import FaissSearch
print(FaissSearch(torch.eye(64), 16)(torch.eye(64), 1)[1].flatten().tolist() == list(range(64)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"
