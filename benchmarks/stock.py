"""The baselines: what people write with WebDataset, Pillow, timm and open_clip. None uses this package.

All are tuned: channels-last, and bfloat16 where it is native. Labels and soft targets come ready, by key.
"""

import argparse
import csv
import json
import time
from pathlib import Path

import numpy as np
import timm
import torch
import webdataset
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch.nn.functional import binary_cross_entropy_with_logits, normalize
from torch.utils.data import DataLoader
from torchvision import transforms

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
NORMALISE = transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
BFLOAT16 = DEVICE.type == "cuda" or (
    torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu.get_capabilities()["avx512_bf16"]
)


def transform(size, augment):
    crop = [transforms.RandomResizedCrop(size, (0.7, 1)), transforms.RandomHorizontalFlip()]
    return transforms.Compose(
        [*(crop if augment else [transforms.Resize((size, size))]), transforms.ToTensor(), NORMALISE]
    )


def batches(dataset, size, batch_size, augment, workers, preprocess=None):
    """Images and their keys, as numbers."""
    shards = sorted(map(str, Path(dataset).glob("shards/*.tar")))
    samples = webdataset.WebDataset(shards, shardshuffle=100 * augment)
    samples = samples.shuffle(1000) if augment else samples
    samples = samples.decode("pil", only="jpg").to_tuple("jpg", "__key__")
    samples = samples.map_tuple(preprocess or transform(size, augment), int)
    workers = min(workers, len(shards))
    return DataLoader(
        samples,
        batch_size,
        num_workers=workers,
        pin_memory=DEVICE.type == "cuda",
        persistent_workers=workers > 0,
    )


def tuned(model, call=None):
    """The function that runs `model`, or its method `call`."""
    model.to(DEVICE, memory_format=torch.channels_last)
    torch.backends.cudnn.benchmark = True

    def forward(images):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=BFLOAT16):
            return (call or model)(
                images.to(DEVICE, non_blocking=True, memory_format=torch.channels_last)
            ).float()

    return forward


def build(options, classes, pretrained=True):
    model = timm.create_model(options.model, pretrained, num_classes=classes)
    return model, tuned(model)


def train(options):
    """Writes the mAP on `--val`, and the images a second of the last epoch."""
    torch.manual_seed(0)
    tables = {name: torch.from_numpy(array).to(DEVICE) for name, array in np.load(options.tables).items()}
    labels = tables["targets"]
    model, forward = build(options, labels.shape[1], not options.untrained)
    with torch.no_grad():
        model.fc.weight.zero_()
        model.fc.bias.copy_(((labels.sum(0) + 1) / (len(labels) + 2)).logit())
    if options.frozen:
        for name, stage in model.named_children():
            stage.train(name in ("layer4", "fc")).requires_grad_(name in ("layer4", "fc"))
    body = [value for name, value in model.named_parameters() if value.requires_grad and "fc." not in name]
    optimiser = torch.optim.AdamW([{"params": body}, {"params": model.fc.parameters()}])
    loader = batches(options.data, options.size, options.batch_size, True, options.workers)
    steps = options.epochs * (-(-len(labels) // options.batch_size) + max(loader.num_workers - 1, 0))
    rates = [3e-3 if options.frozen else 5e-4, 9e-3]
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, rates, steps, None, None, 0.15, cycle_momentum=False
    )
    for _ in range(options.epochs):
        began = time.perf_counter()
        for images, keys in loader:
            keys = keys.to(DEVICE, non_blocking=True)
            value = binary_cross_entropy_with_logits(forward(images), labels[keys]) * labels.shape[1]
            value.backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
        result = {"loss": value.item(), "images_per_second": len(labels) / (time.perf_counter() - began)}
    torch.save(model.state_dict(), options.out.with_suffix(".pt"))
    if options.val:
        from sklearn.metrics import average_precision_score

        model.eval()
        logits, keys = infer(forward, batches(options.val, options.size, 32, False, options.workers))
        result["map"] = 100 * average_precision_score(tables["val"].cpu()[keys] > 0, logits)
    options.out.write_text(json.dumps(result))


@torch.inference_mode()
def infer(forward, loader):
    return map(torch.cat, zip(*((forward(images).cpu(), keys) for images, keys in loader), strict=True))


def embed(options):
    model, forward = build(options, 0)
    model.eval()
    features, _ = infer(forward, batches(options.data, options.size, 32, False, options.workers))
    np.save(options.out, features.numpy())


def probe(options):
    """Embeds both sets with open_clip, and fits scikit-learn with the unknown labels absent."""
    import open_clip
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import average_precision_score
    from sklearn.multiclass import OneVsRestClassifier

    model, _, preprocess = open_clip.create_model_and_transforms(options.model)
    forward, tables = tuned(model.eval(), model.encode_image), np.load(options.tables)
    began = time.perf_counter()
    (features, keys), (val_features, val_keys) = (
        infer(forward, batches(data, None, 32, False, options.workers, preprocess))
        for data in (options.data, options.val)
    )
    seconds = time.perf_counter() - began
    fitted = OneVsRestClassifier(LogisticRegression()).fit(normalize(features), tables["labels"][keys] > 0)
    scores = fitted.decision_function(normalize(val_features))
    mean_ap = 100 * average_precision_score(tables["val"][val_keys] > 0, scores)
    options.out.write_text(json.dumps({"map": mean_ap, "embedding": seconds}))


class Files(torch.utils.data.Dataset):
    def __init__(self, folder, size):
        self.files, self.transform = sorted(folder.iterdir()), transform(size, False)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, number):
        return self.transform(Image.open(self.files[number]).convert("RGB")), number


def predict(options):
    weights = timm.models.load_state_dict(str(options.weights))
    model, forward = build(options, len(weights.get("fc.bias", weights.get("head.bias"))), pretrained=False)
    model.eval().load_state_dict(weights)
    files = Files(options.data, options.size)
    logits, _ = infer(forward, DataLoader(files, 32, num_workers=options.workers))
    scores, classes = logits.sigmoid().topk(5)
    with options.out.open("w", newline="") as file:
        for path, own, values in zip(files.files, classes.tolist(), scores.tolist(), strict=True):
            csv.writer(file).writerows((path, *pair) for pair in zip(own, values, strict=True))


def main():
    jobs = {job.__name__: job for job in (train, embed, probe, predict)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    for name in ("data", "val", "tables", "weights", "out"):
        parser.add_argument(f"--{name}", type=Path)
    for name, default in {"size": 128, "batch-size": 50, "epochs": 3, "workers": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--untrained", action="store_true", help="download no weights")
    parser.add_argument("--frozen", action="store_true", help="train only the last stage, as our recipe does")
    options = parser.parse_args()
    jobs[options.job](options)


if __name__ == "__main__":
    main()
