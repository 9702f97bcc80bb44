import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from dist_train import losses
from dist_train.models.network import Network
from dist_train.runtime.files import read_tensors
from dist_train.training.engines import loss_scaling
from tests.support.plants import count_calls, divide_all_parameters, same_bits, stop_after, together

PLAIN = {"loss.name": "ne", "engine.precision": "float32", "data.val": None}
NO_BATCHNORM = PLAIN | {"model.name": "test_vit", "train.head_learning_rate": 1e-3, "model.frozen": 0.3}
DDP = {"engine.name": "ddp"}
ZERO = {stage: {"engine.name": "deepspeed", "engine.zero_stage": stage} for stage in (1, 2, 3)}
ENGINES = pytest.mark.parametrize("engine", [DDP, *ZERO.values()], ids=["ddp", "zero1", "zero2", "zero3"])
STOPPED = 128 + signal.SIGTERM


def curve(job, folder=None):
    return [row["loss"] for row in job.metrics(folder)]


def checkpoint(folder, step):
    return read_tensors(folder / "checkpoints" / f"step-{step:09}.safetensors")


def assert_close_state(state, expected):
    assert state.keys() == expected.keys()
    for name, tensor in state.items():
        # AdamW makes full-sized steps out of a gradient that is only rounding, as a key's bias has.
        if not name.endswith("qkv.bias"):
            assert (tensor - expected[name]).norm() <= 2e-3 * expected[name].norm() + 1e-12, name


@ENGINES
def test_two_ranks_of_any_engine_follow_one_ranks_curve(job, start, drawn, tmp_path, engine):
    settings, alone = NO_BATCHNORM | {"data.val": drawn.val}, tmp_path / "alone"
    start(settings | {"run.dir": alone}).finish()
    thrifty = {"train.micro_batch_size": 6, "engine.activation_checkpointing": True}
    start(settings | engine | thrifty, 2, divide_all_parameters).finish()
    assert curve(job) == pytest.approx(curve(job, alone), rel=1e-4)
    assert_close_state(checkpoint(job.folder, 14), checkpoint(alone, 14))
    result, expected = (json.loads((folder / "eval.json").read_text()) for folder in (job.folder, alone))
    assert (result["images"], result["map"]) == (101, pytest.approx(expected["map"], abs=0.1))


def test_a_run_moves_between_engines_and_numbers_of_ranks(job, start, tmp_path):
    alone = tmp_path / "alone"
    start(NO_BATCHNORM | {"run.dir": alone}).finish()
    legs = [(ZERO[2], 2, 2), (ZERO[3], 3, 4), (DDP, 4, 6), (ZERO[1], 1, 8), (DDP, 2, 10), (ZERO[1], 4, 12)]
    for engine, count, step in legs:
        ranks = start(NO_BATCHNORM | engine, count, together(divide_all_parameters, stop_after(step)))
        assert ranks.wait() == [STOPPED] * count, ranks.output()
    start(NO_BATCHNORM).finish()
    # A lost or repeated sample, or a reset optimiser, would show in both.
    assert curve(job) == pytest.approx(curve(job, alone), rel=1e-4)
    assert_close_state(checkpoint(job.folder, 14), checkpoint(alone, 14))


@ENGINES
def test_three_ranks_resume_to_the_same_bits(job, start, tmp_path, engine):
    settings = PLAIN | engine | {"checkpoint.every_steps": 5, "model.frozen": 0.4}
    start(settings, 3, divide_all_parameters).finish()
    unbroken = shutil.copytree(job.folder, tmp_path / "unbroken")
    (job.folder / "model.safetensors").unlink()
    max((job.folder / "checkpoints").iterdir()).unlink()
    assert "Resuming from step 10" in start(settings, 3, divide_all_parameters).finish()
    assert same_bits(job.folder, unbroken)


def poison_the_third_forward_pass(rank):
    def poisoned(forward, network, images):
        return forward(network, images * torch.nan)

    if rank == 0:
        count_calls(Network, "forward", 3, poisoned)


def make_the_fifth_loss_infinite(rank):
    """Its gradient stays finite."""
    if rank == 1:
        count_calls(losses, "entry_losses", 5, lambda original, *arguments: original(*arguments) + torch.inf)


@ENGINES
def test_a_step_that_is_not_finite_on_one_rank_changes_nothing_on_any(job, start, engine):
    settings = PLAIN | engine | {"train.epochs": 1, "checkpoint.every_steps": 1, "checkpoint.keep": 7}
    plants = together(divide_all_parameters, poison_the_third_forward_pass, make_the_fifth_loss_infinite)
    assert "2 steps skipped as not finite" in start(settings, 2, plants).finish()
    assert [row["step"] for row in job.metrics() if row["loss"] is None] == [3, 5]
    for step in (3, 5):
        before, after = (checkpoint(job.folder, number) for number in (step - 1, step))
        assert all(torch.equal(before[name], after[name]) for name in before if "num_batches" not in name)
    assert all(tensor.isfinite().all() for tensor in job.weights().values())


@pytest.mark.parametrize("engine", [DDP, ZERO[3]], ids=["ddp", "zero3"])
def test_batchnorm_keeps_float32_statistics_under_bfloat16(job, start, engine):
    start(PLAIN | engine | {"engine.precision": "bfloat16", "train.epochs": 1}, 2).finish()
    weights = load_file(job.folder / "model.safetensors")
    variances = torch.cat([tensor for name, tensor in weights.items() if name.endswith("running_var")])
    assert variances.dtype == torch.float32
    assert variances.isfinite().all() and (variances != 1).all()
    assert None not in curve(job)


def test_deepspeed_trains_twice_in_one_process(job, tmp_path, device):
    settings = NO_BATCHNORM | {"engine.device": device.type, "train.epochs": 1}
    job.train(settings)
    for stage in (3, 1):
        job.train(settings | ZERO[stage] | {"run.dir": tmp_path / str(stage)})
        assert curve(job, tmp_path / str(stage)) == pytest.approx(curve(job), rel=1e-3)


@ENGINES
def test_the_gradients_norm_is_logged_and_clipped_alike_by_all_engines(job, start, tmp_path, engine):
    settings = NO_BATCHNORM | {"train.epochs": 1, "checkpoint.every_steps": 1, "checkpoint.keep": 7}
    job.train(settings | {"run.dir": tmp_path / "free"})
    start(settings | engine | {"train.max_grad_norm": 0.01}, 2).finish()
    for folder, expected in ((job.folder, 0.01), (tmp_path / "free", job.metrics()[0]["grad_norm"])):
        # After one step, AdamW's first moment is a tenth of the gradient.
        moments = [value for name, value in checkpoint(folder, 1).items() if name.endswith("exp_avg")]
        assert 10 * torch.nn.utils.get_total_norm(moments) == pytest.approx(expected, rel=1e-3)
    assert job.metrics()[0]["grad_norm"] > 0.1


FLOAT16 = NO_BATCHNORM | {
    "engine.precision": "float16",
    "train.epochs": 1,
    "checkpoint.every_steps": 1,
    "checkpoint.keep": 7,
}


@pytest.mark.parametrize("engine", [DDP, ZERO[2], ZERO[3]], ids=["ddp", "zero2", "zero3"])
def test_float16_follows_float32_with_true_gradients(job, tmp_path, device, engine):
    settings = FLOAT16 | {"engine.device": device.type}
    job.train(settings | {"engine.precision": "float32", "run.dir": tmp_path / "wide"})
    job.train(settings | engine)
    for key in ("loss", "grad_norm"):
        narrow, wide = (
            [row[key] for row in job.metrics(folder)] for folder in (job.folder, tmp_path / "wide")
        )
        assert narrow == pytest.approx(wide, rel=0.02)


def start_too_high(rank):
    loss_scaling.FIRST_SCALE = 2.0**24


def test_an_overflow_halves_the_loss_scale_and_a_resumed_run_keeps_it(job, start, tmp_path):
    start(FLOAT16, 2, start_too_high).finish()
    skipped = curve(job).count(None)
    assert 0 < skipped < 7
    assert checkpoint(job.folder, 7)["optimiser/loss/scale"][0] == 2.0 ** (24 - skipped)
    unbroken = shutil.copytree(job.folder, tmp_path / "unbroken")
    for file in (job.folder / "model.safetensors", max((job.folder / "checkpoints").iterdir())):
        file.unlink()
    start(FLOAT16, 2).finish()
    assert same_bits(job.folder, unbroken)


def test_loss_scaling_keeps_a_gradient_that_float16_cannot_hold():
    weight = torch.ones(1, requires_grad=True)
    scale = loss_scaling.LossScale([weight], weight.device, None)
    scale.apply(lambda logits: 1e-8 * logits.sum())(weight.half().float()).backward()
    assert weight.grad.item() == pytest.approx(1e-8, rel=0.01)
    for _ in range(loss_scaling.GROWTH_STEPS):
        scale.update(torch.tensor(True))
    assert scale.state.tolist() == [2 * loss_scaling.FIRST_SCALE, 0]
