import pytest
import torch
from timm.layers import AttentionPoolLatent

from dist_train.models import factory, pooling


@pytest.mark.parametrize("name", ["test_vit3", "vit_base_patch32_siglip_256"])
def test_tokens_give_the_logits_of_their_images(name, device):
    network = factory.create(name, 5, 64, torch.float32, pretrained=False).to(device).eval()
    images = torch.randint(256, (3, 3, 64, 64), dtype=torch.uint8, device=device)
    torch.testing.assert_close(network(network.tokens(images)), network(images), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("side", "count", "span"), [(14, 7, 2), (4, 4, 1), (16, 7, 3)])
def test_regions_are_squares_that_reach_from_corner_to_corner(side, count, span):
    layer, grid = AttentionPoolLatent(16, num_heads=2), torch.randn(2, side, side, 16)
    found = pooling.pool_regions(layer, torch.cat([torch.randn(2, 1, 16), grid.flatten(1, 2)], 1))
    assert found.shape == (2, count**2, 16)
    torch.testing.assert_close(found[:, count - 1], layer(grid[:, :span, -span:].flatten(1, 2)))
    torch.testing.assert_close(found[:, -1], layer(grid[:, -span:, -span:].flatten(1, 2)))
