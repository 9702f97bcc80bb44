"""A plain PyTorch loop with the default loss. The marked lines are all that softexposure adds.

python examples/own_loop.py DATASET MODEL IMAGE_SIZE [key=value ...]
"""

import sys

import timm
import torch
from torch.utils.data import DataLoader

from dist_train import LabelledImages, PartialLabelLoss  # added

location, name, size, *words = sys.argv[1:]
settings = dict(word.split("=", 1) for word in words)
device = "cuda" if torch.cuda.is_available() else "cpu"

expected = timm.get_pretrained_cfg(name)
data = LabelledImages(location, int(size), mean=expected.mean, std=expected.std)  # added
criterion = PartialLabelLoss(data, settings)  # added

pretrained = settings.get("model.pretrained") != "false"
model = timm.create_model(name, pretrained=pretrained, num_classes=len(data.classes)).to(device)
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
for epoch in range(3):
    losses = []
    for images, _labels, ids in DataLoader(data, batch_size=32, shuffle=True, drop_last=True):
        loss = criterion(model(images.to(device)), ids)  # added
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    print(f"epoch {epoch + 1}: loss {torch.stack(losses).mean():.3f}")
