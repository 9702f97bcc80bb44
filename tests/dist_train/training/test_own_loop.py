import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader

from dist_train import LabelledImages, PartialLabelLoss, load_run, losses

EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "own_loop.py"


def test_the_example_learns_with_under_ten_added_lines(learnt, monkeypatch, capsys):
    words = [
        f"{key}={str(value).lower() if value is False else value}" for key, value in learnt.settings.items()
    ]
    monkeypatch.setattr(sys, "argv", ["own_loop.py", str(learnt.partial), "test_resnet", "32", *words])
    torch.manual_seed(0)
    runpy.run_path(str(EXAMPLE))
    first, _, last = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert last < first
    assert EXAMPLE.read_text().count("# added") < 10


def test_items_are_what_the_trained_model_sees(learnt):
    trained = load_run(learnt.run, {"engine.device": "cpu"})
    wanted = trained.network.body.pretrained_cfg
    data = LabelledImages(learnt.partial, 32, mean=wanted["mean"], std=wanted["std"])
    images, labels, ids = next(iter(DataLoader(data, 8, shuffle=True, num_workers=1)))
    assert np.array_equal(labels, data.dataset.labels.dense(ids.numpy()))
    expected = trained.predict(learnt.images / name for name in data.dataset.names(ids.numpy()))
    np.testing.assert_allclose(trained.network.body(images).sigmoid().detach(), expected, atol=1e-4)
    assert [item[0] for item in LabelledImages(learnt.partial, 20, lambda image: image.size)] == [
        (20, 20)
    ] * 150


def test_the_default_loss_is_cross_entropy_towards_the_chances(learnt, device):
    data = LabelledImages(learnt.partial, 32)
    criterion, ids = PartialLabelLoss(data, learnt.settings), torch.tensor([5, 149, 0])
    logits, labels = torch.randn(3, 16), torch.stack([data[at][1] for at in ids])
    targets = torch.where(labels == 0, criterion.exposure(ids), (labels > 0).float())
    expected = binary_cross_entropy_with_logits(logits, targets, reduction="sum") / 3
    torch.testing.assert_close(criterion(logits.to(device), ids).cpu(), expected)
    for wrong in ((logits[:, :5], ids), (logits, labels), (logits, -ids)):
        with pytest.raises(ValueError, match="Expected"):
            criterion(*wrong)


@pytest.mark.parametrize("name", losses.LOSSES)
def test_every_loss_gives_a_gradient_and_leaves_the_random_state(learnt, name):
    logits, state = torch.randn(4, 16, requires_grad=True), torch.get_rng_state()
    criterion = PartialLabelLoss(LabelledImages(learnt.partial), learnt.settings | {"loss.name": name})
    assert torch.equal(torch.get_rng_state(), state)
    criterion(logits, [0, 1, 2, 3], epoch=1).backward()
    assert 0 < logits.grad.abs().sum() < torch.inf
