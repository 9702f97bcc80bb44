import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dist_train import losses
from dist_train.config.schema import LossConfig
from dist_train.losses import LOSSES, Context, Evidence, Needs, entry_losses
from sharding.errors import UserError


def sp(a):
    return float(np.logaddexp(0, a))


def slow_loss(config, logits, labels, evidence, epoch):
    """The batch's summed loss, entry by entry as docs/method.md states it."""
    images, classes = labels.shape
    unknown_logits = sorted(logits[labels == 0], reverse=True)
    ignored = unknown_logits[: math.ceil(config.ignored_per_image * images)]
    rejected = unknown_logits[: math.ceil(round(config.rejection_growth * epoch * images * classes, 6))]
    total = 0
    for (x, c), z in np.ndenumerate(logits):
        e, m = evidence[x, c], max(1 / (1 + math.exp(-z)) - 0.05, 0)
        if labels[x, c] == 1:
            loss = config.positive_weight * sp(-z)
        elif labels[x, c] == -1:
            loss = -m * math.log(1 - m) if config.name == "pasl" else sp(z)
        elif config.name in ("ne", "wne"):
            loss = 0
        elif config.name == "fe":
            loss = sp(z)
        elif config.name == "ls":
            loss = sp(-z / config.temperature)
        elif config.name in ("se", "se-l", "se-i"):
            loss = sp(-z / e)
        elif config.name == "cse":
            loss = e * sp(-z) + (1 - e) * sp(z)
        elif config.name == "llr":
            loss = 0 if z in rejected else sp(z)
        else:
            loss = 0 if z in ignored or e > config.max_prior else -(m**config.unknown_focus) * math.log(1 - m)
        if config.name == "wne" and loss:
            r = np.mean(labels[x] != 0)
            loss *= 5.45 - 4.45 * r if config.weighting == "line" else 1 / r
        total += loss
    return total


def example(name, seed, images=6, classes=9):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 4, (images, classes)).astype(np.float32)
    labels = rng.choice([1, -1, 0], (images, classes), p=[0.1, 0.1, 0.8]).astype(np.int8)
    evidence = rng.random((images, classes), np.float32)
    if name.startswith("se"):
        evidence = (np.exp(5 * evidence) * rng.choice([-1, 1], evidence.shape)).astype(np.float32)
    return logits, labels, evidence


def context_for(config, evidence, *rest):
    part = {"cse": "soft_targets", "pasl": "priors"}.get(config.name, "temperatures")
    return Context(config, Evidence(**{part: evidence} if LOSSES[config.name].needs else {}), *rest)


@pytest.mark.parametrize("name", LOSSES)
@given(
    seed=st.integers(0, 10**6),
    epoch=st.integers(0, 30),
    weight=st.sampled_from([1, 5]),
    weighting=st.sampled_from(["line", "inverse"]),
)
def test_a_loss_equals_its_literal_twin(name, seed, epoch, weight, weighting):
    config = LossConfig(name=name, positive_weight=weight, weighting=weighting, rejection_growth=0.05)
    arrays = example(name, seed)
    logits, labels, evidence = map(torch.from_numpy, arrays)
    found = entry_losses(logits, labels, context_for(config, evidence, epoch)).sum()
    assert found.item() == pytest.approx(slow_loss(config, *arrays, epoch), rel=1e-4)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_loss_and_gradient_are_finite_in_every_precision(name, dtype, device):
    labels = torch.tensor([1, -1, 0], dtype=torch.int8, device=device)[:, None].expand(3, 201)
    evidence = torch.from_numpy(example(name, 0, 3, 201)[2]).to(device)
    context = context_for(LossConfig(name=name), evidence, 2)
    results = []
    for kind in (dtype, torch.float32):
        logits = torch.arange(-100, 101, device=device).repeat(3, 1).to(kind).requires_grad_()
        entries = entry_losses(logits, labels, context)
        entries.sum().backward()
        assert entries.dtype == torch.float32
        assert entries.isfinite().all() and logits.grad.isfinite().all()
        results.append((entries, logits.grad.float()))
    torch.testing.assert_close(*results, rtol=0.01, atol=1e-4)


@pytest.mark.parametrize("name", ["cse", "ne", "fe", "ls", "se", "llr"])
def test_with_every_label_known_it_is_cross_entropy(name):
    logits = torch.from_numpy(example(name, 1)[0])
    present = torch.rand(logits.shape, generator=torch.Generator().manual_seed(0)) < 0.3
    found = entry_losses(logits, (2 * present - 1).to(torch.int8), Context(LossConfig(name=name), epoch=3))
    expected = torch.nn.functional.binary_cross_entropy_with_logits(logits, present.float(), reduction="none")
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["pasl", "llr"])
def test_ranks_select_together(name):
    config = LossConfig(name=name, ignored_per_image=3, rejection_growth=0.1)
    logits, labels, evidence = map(torch.from_numpy, example(name, 2, images=7))
    parts, sent, barrier = (
        [slice(0, 1), slice(1, 4), slice(4, 7)],
        [None] * 3,
        threading.Barrier(3, timeout=60),
    )

    def rank(number):
        def concatenate(tensor):
            sent[number] = tensor
            barrier.wait()
            return torch.stack(sent).flatten()

        rows = parts[number]
        return entry_losses(
            logits[rows], labels[rows], context_for(config, evidence[rows], 3, 7, concatenate)
        )

    with ThreadPoolExecutor(3) as threads:
        together = torch.cat(list(threads.map(rank, range(3))))
    torch.testing.assert_close(together, entry_losses(logits, labels, context_for(config, evidence, 3)))


def test_a_mistyped_loss_is_refused_with_the_list_of_losses(job):
    with pytest.raises(UserError, match=r"loss\.name cannot be 'soft'.*'se'"):
        job.train({"loss.name": "soft"})


def test_one_declaration_adds_a_loss_and_brings_its_evidence(job, monkeypatch):
    monkeypatch.setattr(losses, "LOSSES", dict(LOSSES))
    monkeypatch.setattr("dist_train.exposure.stage.LOSSES", losses.LOSSES)
    seen = []

    @losses.declare("mine", Needs.IMAGE_TEMPERATURES)
    def mine(logits, labels, context):
        seen.append(context.evidence.temperatures.shape)
        return logits.square()

    job.train({"loss.name": "mine", "data.val": None})
    assert seen == [(32, 16)] * 14
