import pytest
import torch

from dist_train import model
from sharding.errors import UserError


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet", "vgg11"])
def test_any_timm_model_starts_at_the_given_float32_logits(name, device):
    network = model.create(name, 5, 32, torch.bfloat16, pretrained=False)
    start = torch.tensor([-3.001, -3.002, 0.0, 1.0, 2.0])
    network.start_at(start)
    logits = network.to(device)(torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8, device=device))
    assert torch.equal(logits.cpu(), start.expand(2, -1))


def test_frozen_stages_keep_weights_and_statistics():
    network = model.create("resnet18", 5, 32, torch.float32, pretrained=False)
    network.freeze(0.4)
    network.train()
    learning = {name.split(".")[0] for name, value in network.body.named_parameters() if value.requires_grad}
    assert learning == {"layer2", "layer3", "layer4", "fc"}
    assert not network.body.layer1[0].bn1.training
    assert network.body.layer2[0].bn1.training


def test_a_mistyped_model_gets_a_suggestion():
    with pytest.raises(UserError, match=r"Did you mean resnet18\.a1_in1k"):
        model.create("resnet18.a1_in1", 5, 32, torch.float32, pretrained=True)


def test_weights_of_another_model_are_refused(tiny):
    with pytest.raises(UserError, match="holds weights of that model"):
        model.create("resnet18", 5, 32, torch.float32, pretrained=True, weights=tiny["exposure.weights"])
