import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score
from torch.nn.functional import normalize

from dist_train.exposure import regions, teacher
from dist_train.exposure.teacher import Block
from dist_train.runtime.world import World

IMAGES, REGIONS, WIDTH, CLASSES = 1200, 9, 64, 10


def photos(seed=0):
    """Each class that an image holds shows in one of its regions. The names point roughly the right way."""
    generator = torch.Generator().manual_seed(seed)
    looks = torch.randn(CLASSES, WIDTH, generator=generator)
    truth = torch.rand(IMAGES, CLASSES, generator=generator) < 0.1
    parts = 1.7 * torch.randn(IMAGES, REGIONS, WIDTH, generator=generator)
    image, label = truth.nonzero().T
    place = torch.randint(REGIONS, image.shape, generator=generator)
    parts.index_put_((image, place), looks[label], accumulate=True)
    views = normalize(torch.cat([parts.mean(1, keepdim=True), parts], 1), dim=2)
    known = truth & (torch.rand(truth.shape, generator=generator) < 0.1)
    return views, truth, known, looks + 0.6 * torch.randn(looks.shape, generator=generator)


def fit(views, known, names, device="cpu"):
    block = Block(views.to(device), *known.to(device).nonzero().T)
    shape, names = (*views.shape[1:], known.shape[1]), None if names is None else names.to(device)
    return teacher.fit(
        lambda: [block], lambda: [block], list, shape, names, World(torch.device(device))
    ), block


def mean_ap(views, truth, known, names, device="cpu"):
    fitted, block = fit(views, known, names, device)
    return 100 * average_precision_score(truth, fitted.held_out_scores(block).cpu()), fitted.trust.cpu()


def test_a_name_is_trusted_as_far_as_the_labels_bear_it_out(device):
    views, truth, known, names = photos()
    without, _ = mean_ap(views, truth, known, None, device)
    right, trust = mean_ap(views, truth, known, names, device)
    assert right > without + 2 and trust.min() > 0.5
    for wrong in (names.roll(1, 0), torch.randn(names.shape, generator=torch.Generator().manual_seed(9))):
        found, trust = mean_ap(views, truth, known, wrong, device)
        assert found == pytest.approx(without, abs=1) and trust.max() < 0.5
    _, trust = mean_ap(views, truth, known, torch.cat([names[:5], names[5:].roll(1, 0)]), device)
    assert trust[:5].min() > 2 * trust[5:].max()


def test_classes_without_a_positive_go_by_their_names():
    views, truth, known, names = photos()
    assert mean_ap(views, truth, known & False, names)[0] > 50
    known[:, 0] = False
    fitted, _ = fit(views, known, names)
    assert average_precision_score(truth[:, 0], fitted.scores(views)[:, 0]) > 0.5


def test_scores_are_standardised():
    views, _, known, names = photos()
    fitted, block = fit(views, known, names)
    deviation, mean = torch.std_mean(fitted.held_out_scores(block), 0)
    torch.testing.assert_close((mean, deviation), (0 * mean, 0 * mean + 1), atol=0.01, rtol=0)


def test_with_one_view_a_known_positive_gets_the_discriminant_of_the_others():
    views, _, known, _ = photos()
    views, known = views[:200, :1], known[:200]
    fitted, block = fit(views, known, None)
    raw = fitted.held_out_scores(block) * fitted.moments[1, :, 1] + fitted.moments[0, :, 1]
    centred = (views[:, 0] - views[:, 0].mean(0)).double().numpy()
    covariance = centred.T @ centred / len(centred)
    inverse = np.linalg.inv(covariance + np.trace(covariance) / WIDTH * np.eye(WIDTH))
    for image, label in np.ndindex(20, CLASSES):
        others = known[:, label].numpy() & (np.arange(200) != image)
        scores = centred @ inverse @ centred[others].sum(0)
        expected = scores[image] / scores.std() if others.any() else 0
        assert raw[image, label].item() == pytest.approx(expected, abs=2e-3)


def test_regions_survive_two_bits(device):
    parts = normalize(torch.randn(5, 49, 768) + 2 * torch.randn(5, 1, 768), dim=2).to(device)
    rows = {name: tensor.cpu().numpy() for name, tensor in regions.pack(parts).items()}
    assert sum(array[0].nbytes for array in rows.values()) == 11_042
    assert torch.cosine_similarity(regions.unpack(rows, device), parts, 2).min() > 0.98
