"""Faults that a test plants in its ranks, so that they strike at a known place."""

import itertools
import os
import signal
from functools import partial

import torch
from safetensors.torch import load_file

from dist_train.exposure.neighbours import lookups
from dist_train.training import loop
from dist_train.training.engines import zero
from tests.support.forked import until


def at_step(step, action, rank=None):
    """Call `action()` as step number `step` begins, on one rank or on all."""
    return partial(_at_step, step, action, rank)


def stop_after(step, number=signal.SIGTERM, rank=0):
    """The ranks vote as a step begins, so the signal comes one step earlier."""
    return at_step(step - 1, partial(signal.raise_signal, number), rank)


def together(*plants):
    return partial(_together, plants)


def hold_at(step, gate):
    """The main rank prints `Holding` as the step begins, and goes on once the file `gate` exists."""
    return at_step(step, partial(hold, gate), 0)


def hold(gate):
    print("Holding", flush=True)
    until(gate.exists)


def ask_for_each_batch(_rank):
    """A tiny set fits into one lookup, which would leave the pool nothing to do after the first step."""
    lookups.GROUP = 1


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def divide_all_parameters(_rank):
    """The tiny models' parameters are all of a size that ZeRO's stage 3 would keep whole."""
    zero.KEPT_WHOLE = 0


def same_bits(folder, other):
    weights, expected = (load_file(path / "model.safetensors") for path in (folder, other))
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    return True


def count_calls(owner, name, call, instead):
    """Replace the `call`-th call of `owner.name` by `instead(original, *arguments)`."""
    original, calls = getattr(owner, name), itertools.count(1)

    def replacement(*arguments):
        return instead(original, *arguments) if next(calls) == call else original(*arguments)

    setattr(owner, name, replacement)


def _at_step(step, action, wanted, rank):
    original = loop.Loop._accumulate

    def accumulate(self, done, *arguments):
        if done + 1 == step and wanted in (None, rank):
            action()
        return original(self, done, *arguments)

    loop.Loop._accumulate = accumulate


def _together(plants, rank):
    for plant in plants:
        plant(rank)
