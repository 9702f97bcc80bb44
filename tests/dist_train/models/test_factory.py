import pytest
import torch
from safetensors.torch import load_file, save_file

from dist_train.models import factory
from sharding.errors import UserError


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet", "vgg11"])
def test_any_timm_model_starts_at_the_given_float32_logits(name, device):
    network = factory.create(name, 5, 32, torch.bfloat16, pretrained=False)
    start = torch.tensor([-3.001, -3.002, 0.0, 1.0, 2.0])
    network.init_head(start)
    logits = network.to(device)(torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8, device=device))
    assert torch.equal(logits.cpu(), start.expand(2, -1))


def test_frozen_stages_keep_weights_and_statistics():
    network = factory.create("resnet18", 5, 32, torch.float32, pretrained=False)
    network.freeze(0.4)
    network.train()
    learning = {name.split(".")[0] for name, value in network.body.named_parameters() if value.requires_grad}
    assert learning == {"layer2", "layer3", "layer4", "fc"}
    assert not network.body.layer1[0].bn1.training
    assert network.body.layer2[0].bn1.training


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_byobnet"])
def test_no_frozen_batchnorm_learns_statistics(name):
    network = factory.create(name, 5, 32, torch.float32, pretrained=False)
    network.freeze(0.5)
    network.train()(torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8))
    norms = [layer for layer in network.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    assert not all(norm.weight.requires_grad for norm in norms)
    assert [bool(norm.num_batches_tracked) for norm in norms] == [norm.weight.requires_grad for norm in norms]


def test_a_mistyped_model_gets_a_suggestion():
    with pytest.raises(UserError, match=r"Did you mean resnet18\.a1_in1k"):
        factory.create("resnet18.a1_in1", 5, 32, torch.float32, pretrained=True)


def test_weights_of_another_model_are_refused(tiny):
    with pytest.raises(UserError, match="holds weights of that model"):
        factory.create("resnet18", 5, 32, torch.float32, pretrained=True, weights=tiny["exposure.weights"])


@pytest.mark.parametrize(("change", "complaint"), [("drop", "lacks layer2"), ("add", "has no layer9")])
def test_weights_that_fit_only_in_part_are_refused(tiny, tmp_path, change, complaint):
    weights = load_file(tiny["exposure.weights"])
    if change == "drop":
        del weights["layer2.0.conv1.weight"]
    else:
        weights["layer9.weight"] = torch.zeros(1)
    save_file(weights, file := tmp_path / "weights.safetensors")
    with pytest.raises(UserError, match=complaint):
        factory.create("test_resnet", 5, 32, torch.float32, pretrained=True, weights=file)


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_efficientnet"])
@pytest.mark.parametrize("classes", [0, 1000])
def test_a_file_loads_whatever_its_classifier_and_image_size(name, classes, tmp_path):
    source = factory.create(name, 7, 32, torch.float32, pretrained=False).body
    torch.save(source.state_dict(), file := tmp_path / "weights.pt")
    body = factory.create(name, classes, 64, torch.float32, pretrained=False, weights=file).body
    first = source.pretrained_cfg["first_conv"]
    assert torch.equal(body.get_submodule(first).weight, source.get_submodule(first).weight)


def test_a_pickle_is_not_executed(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    torch.save({"conv1.weight": Trap()}, file := tmp_path / "weights.pt")
    with pytest.raises(UserError, match="Cannot load weights"):
        factory.create("test_resnet", 5, 32, torch.float32, pretrained=True, weights=file)
    assert not (tmp_path / "sprung").exists()
