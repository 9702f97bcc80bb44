"""A step's arithmetic on fake CUDA tensors, which have a device and a shape but no values and need no GPU.

It catches a tensor that is left on the host, and an operation that would read a value back.
"""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily

from dist_train import losses
from dist_train.config.schema import LossConfig
from dist_train.exposure import regions, soft_targets
from dist_train.exposure.calibration.anchor import guess
from dist_train.exposure.calibration.estimate import Calibration
from dist_train.exposure.calibration.likelihood import Likelihood
from dist_train.exposure.calibration.mixed_model import fit
from dist_train.exposure.embeddings import Embeddings
from dist_train.exposure.neighbours import quantiser, search
from dist_train.exposure.neighbours.index import Neighbours
from dist_train.exposure.teacher import Block, Teacher
from dist_train.exposure.temperatures import Temperatures
from dist_train.exposure.views import Views
from dist_train.models import factory, pooling
from dist_train.runtime import hardware
from dist_train.training.pairing import pair
from sharding.labels import LabelTable

CUDA, B, C, D = torch.device("cuda", 0), 4, 6, 96
LABELS = np.random.default_rng(0).choice([1, 0, -1], (B, C)).astype(np.int8)
NEIGHBOURS = Neighbours(np.array([[1], [2], [3], [0]], np.int32), np.ones((B, 1), np.float32))
pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch, but no GPU")


@pytest.fixture(autouse=True)
def fake(monkeypatch):
    def to_device(array, device):
        """Pinning memory takes a driver."""
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=device)

    monkeypatch.setattr(hardware, "to_device", to_device)
    with FakeTensorMode(allow_non_fake_inputs=True):
        yield


def on_gpu(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=CUDA)


def test_a_tensor_left_on_the_host_is_caught():
    with pytest.raises(RuntimeError, match="device"):
        on_gpu(3) + torch.ones(3)


@pytest.mark.parametrize("name", losses.LOSSES)
def test_the_losses_of_paired_images(name):
    _, labels, evidence = pair(on_gpu(B, 5, D), LABELS, losses.Evidence(*[on_gpu(B, C)] * 3))
    context = losses.Context(LossConfig(name=name), evidence, epoch=2)
    assert losses.entry_losses(on_gpu(B, C), hardware.to_device(labels, CUDA), context).device == CUDA


def test_the_soft_targets(tmp_path):
    packed = regions.pack(on_gpu(B, 4, D))
    for name, like in (packed | {"embeddings.npy": on_gpu(B, D, dtype=torch.float16)}).items():
        np.save(tmp_path / name, np.zeros(like.shape, str(like.dtype).removeprefix("torch.")))
    shapes = (5, D), (D, D), (D, D), (C, D), (C, D), (C, D), (2, C, D), (2, C, 2), (2, C, 2), (C,)
    teacher, views = (
        Teacher(*(on_gpu(*shape) for shape in shapes)),
        Views(Embeddings(tmp_path, True, CUDA), C),
    )
    calibration = Calibration(on_gpu(3, C), *[on_gpu(C)] * 6)
    assert soft_targets.probabilities(np.arange(B), teacher, calibration, views).shape == (B, C)
    block = Block(views(np.arange(B)), *on_gpu(2, 7, dtype=torch.int64))
    assert teacher.held_out_scores(block).device == CUDA


def test_the_calibrations_fit(monkeypatch):
    monkeypatch.setattr("dist_train.exposure.calibration.mixed_model.STEPS", 6)
    counts = on_gpu(C, 40, 3, dtype=torch.float64)
    model = Likelihood(counts, counts.sum(1), guess(counts, counts.sum(1)), at_random=False)
    assert fit(model).loadings.device == CUDA


def test_the_temperatures():
    temperatures = Temperatures(LabelTable.from_dense(LABELS), on_gpu(C, D), "cosine", 10, 0, CUDA)
    assert temperatures(np.arange(B), NEIGHBOURS).device == CUDA


def test_the_search():
    products = search.ProductSearch(on_gpu(1000, D), quantiser.narrowest(CUDA, D))
    assert [found.shape for found in products(on_gpu(B, D), 32)] == [(B, 32)] * 2


@pytest.mark.parametrize("name", ["test_resnet", "test_vit3"])
def test_the_forward_pass(name):
    with unset_fake_temporarily():
        network = factory.create(name, C, 64, torch.float32, pretrained=False)
    for layer in network.modules():
        for key, value in layer.named_parameters(recurse=False):
            setattr(layer, key, torch.nn.Parameter(on_gpu(*value.shape), requires_grad=False))
        for key, value in layer.named_buffers(recurse=False):
            setattr(layer, key, on_gpu(*value.shape, dtype=value.dtype))
    images = on_gpu(B, 64, 64, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
    with torch.no_grad():
        assert network(images).shape == (B, C)
        if pooling.has_attention_pool(network.body):
            tokens = network.tokens(images)
            assert network(tokens).shape == (B, C)
            assert pooling.pool_regions(network.body.attn_pool, tokens.float()).shape == (B, 16, D)
