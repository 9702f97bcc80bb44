import os
import subprocess
import sys

import pytest
import torch

from dist_train.models import factory
from dist_train.models.folding import for_inference
from dist_train.runtime import hardware
from sharding.errors import UserError

pytestmark = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs an x86 CPU with AVX2"
)
VIT = "vit_base_patch32_siglip_256"
IMAGES = torch.randint(256, (4, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def build(name, precision):
    torch.manual_seed(0)
    return factory.create(name, 0, 64, precision, pretrained=False).eval()


@pytest.fixture(scope="module")
def quantised():
    return for_inference(build(VIT, torch.int8))


@torch.no_grad()
def test_embeddings_are_near_those_in_float32(quantised):
    exact, near = build(VIT, torch.float32)(IMAGES), quantised(IMAGES)
    assert 1e-3 < (near - exact).norm() / exact.norm() < 0.1


@torch.no_grad()
def test_an_image_does_not_depend_on_its_batch(quantised):
    others = torch.cat([IMAGES[:1], torch.zeros_like(IMAGES[1:])])
    assert quantised.tokens(IMAGES)[0].equal(quantised.tokens(others)[0])


def test_results_are_kept_apart_only_where_they_differ():
    floats = hardware.fastest_float(torch.device("cpu"))
    for name, differs in ("test_vit3", True), ("test_resnet", False):
        assert (
            build(name, torch.int8).describe_precision() != build(name, floats).describe_precision()
        ) == differs


def test_the_network_that_trains_keeps_its_weights():
    network = build("test_vit3", torch.int8)
    for_inference(network)
    torch.testing.assert_close(
        network.state_dict(), build("test_vit3", torch.int8).state_dict(), rtol=0, atol=0
    )


def test_the_largest_products_do_not_overflow_on_avx2():
    code = """
import torch
from dist_train.models import int8
layer = torch.nn.Linear(64, 16, bias=False).requires_grad_(False)
layer.weight.fill_(1)
print(int8._Linear(layer, int8.ZERO)(torch.ones(8, 64)).round().unique().item())
"""
    held = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert subprocess.check_output([sys.executable, "-c", code], env=held, text=True) == "64.0\n"


def test_a_gpu_refuses_it():
    with pytest.raises(UserError, match="x86"):
        hardware.choose_precision(torch.device("cuda"), "int8")
