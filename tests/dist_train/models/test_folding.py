import copy

import pytest
import torch
from torch import nn

from dist_train.models import factory
from dist_train.models.folding import fold_frozen, for_inference


@pytest.mark.parametrize(
    ("name", "folded"),
    [("test_resnet", True), ("test_efficientnet", True), ("test_byobnet", True), ("test_vit", False)],
)
def test_the_copy_gives_the_same_logits_without_batchnorm(name, folded, device, monkeypatch):
    torch.manual_seed(0)
    network = factory.create(name, 5, 32, torch.float32, pretrained=False).to(device)
    images = torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8, device=device)
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
    fast = for_inference(network)
    assert network.training
    assert any(isinstance(module, nn.BatchNorm2d) for module in network.modules()) == folded
    expected = network.eval()(images)
    monkeypatch.delattr(nn.functional, "batch_norm")
    torch.testing.assert_close(fast(images), expected, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_folding_frozen_stages_changes_neither_the_state_nor_the_gradients(name, device):
    torch.manual_seed(0)
    plain = factory.create(name, 5, 32, torch.float32, pretrained=False).to(device)
    plain.freeze(0.5)
    folded = copy.deepcopy(plain)
    fold_frozen(folded)
    assert len(list(folded.buffers())) > len(list(plain.buffers()))
    images = torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8, device=device)
    for network in (plain, folded):
        network.train()(images).square().sum().backward()
    gradients = [{key: value.grad for key, value in each.named_parameters()} for each in (folded, plain)]
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-2)
    torch.testing.assert_close(folded.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_nfnet"])
def test_weights_in_bfloat16_give_what_autocast_gives(name, device):
    network = factory.create(name, 5, 32, torch.bfloat16, pretrained=False).to(device).eval()
    images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8, device=device)
    torch.testing.assert_close(for_inference(network)(images), network(images), rtol=1e-2, atol=1e-2)
