import numpy as np
import pytest
import torch

from sharding.dataset import Dataset
from sharding.device_decoding import decode_batch
from sharding.errors import UserError
from sharding.images import decode, find_images
from sharding.order import Order
from sharding.stream import Augmentation, Loader


def both_ways(files, device):
    """Each image's mean difference from the host's decoding, and the slots that the host had to decode."""
    views, asked = Augmentation(0.5, True).draw(0, 0, np.arange(len(files))), []

    def on_host(slot):
        asked.append(slot)
        return decode(files[slot], 96, *views[slot])

    found = decode_batch(files, 96, views, device, on_host).cpu().numpy()
    expected = np.stack([decode(data, 96, *view) for data, view in zip(files, views, strict=True)])
    return np.abs(found.astype(int) - expected).mean((1, 2, 3)), asked


def test_a_stream_has_the_hosts_samples_crops_and_flips(drawn, device):
    dataset = Dataset.open(drawn.full)
    arguments = Order(len(dataset), 24, seed=5), range(3), range(24), Augmentation(0.7, True)
    host, other = (Loader(dataset, 64, device, 0, on_device).train(*arguments) for on_device in (False, True))
    for expected, found in zip(host, other, strict=True):
        assert np.array_equal(found.ids, expected.ids)
        assert found.images.device == device and found.images.is_contiguous(memory_format=torch.channels_last)
        assert (found.images.float() - expected.images).abs().mean() < 2


def test_odd_images_look_as_they_do_on_the_host(shared, device):
    folder = shared / "formats/odd-images"
    names = find_images(folder)
    differences, asked = both_ways([(folder / name).read_bytes() for name in names], device)
    assert differences.max() < 6
    assert "pil_sample_cmyk.jpg" in {names[slot] for slot in asked}
    assert not any(names[slot].startswith("Landscape") for slot in asked)


def test_a_damaged_image_is_left_to_the_host_to_explain(drawn, device):
    (whole,) = Dataset.open(drawn.full).read(np.array([0]))
    with pytest.raises(UserError, match="damaged"):
        both_ways([whole, whole[: len(whole) // 2]], device)


def test_a_decoder_that_reads_nothing_is_an_error_and_a_flawed_image_costs_only_itself(drawn, monkeypatch):
    from torchcodec import decoders

    files, real = Dataset.open(drawn.full).read(np.arange(3)), decoders.decode_jpeg

    def picky(batch, device):
        if files[1] in batch:
            raise RuntimeError("flawed")
        return real(batch, device=device)

    def broken(batch, device):
        raise RuntimeError("built without nvJPEG")

    monkeypatch.setattr(decoders, "decode_jpeg", picky)
    assert both_ways(files, torch.device("cpu"))[1] == [1]
    monkeypatch.setattr(decoders, "decode_jpeg", broken)
    with pytest.raises(UserError, match=r"(?s)without nvJPEG.*data\.decode=host"):
        both_ways(files, torch.device("cpu"))
