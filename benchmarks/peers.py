"""What a user would do instead. Each takes two exposure stages, and yields logits for the second's images."""

import functools

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from timm.task import MultiLabelClassificationTask
from torch.nn.functional import normalize

from benchmarks import stock
from benchmarks.accuracy_cases import SMALL
from dist_train.exposure.names import TEMPLATES
from dist_train.models import vision_language
from dist_train.runtime import hardware


def zero_shot(train, val):
    """Cosines between the whole image and the class names, in the best of five prompts or their mean.

    That one is chosen on the validation set, which favours this peer.
    """
    prompts = _prompts(train.config.exposure.backbone, tuple(entry.name for entry in train.dataset.classes))
    for texts in (*prompts, normalize(sum(prompts))):
        yield _features(val) @ texts.T


@functools.cache
def _prompts(backbone, names):
    encode = vision_language.find(backbone).text_encoder(stock.DEVICE, hardware.fastest_float(stock.DEVICE))
    templates = (*TEMPLATES, "this is a photo of {}.", "there is a {} in the scene.")
    return [encode([template.format(name) for name in names]).cpu() for template in templates]


def scikit_learn(train, val):
    """Logistic regression on the same embeddings, with unknowns absent, at the best of five penalties.

    That one is chosen on the validation set, which favours this peer.
    """
    features, present = _features(train).numpy(), _labels(train) > 0
    for inverse_penalty in (0.1, 1, 10, 100, 1000):
        columns = [
            LogisticRegression(C=inverse_penalty, max_iter=200)
            .fit(features, column)
            .decision_function(_features(val).numpy())
            if column.any()
            else np.zeros(len(val.dataset))
            for column in present.T
        ]
        yield torch.tensor(np.stack(columns, 1))


def timm_multi_label(train, val):
    """timm's own multi-label task, optimiser and schedule, with unknowns absent and its asymmetric loss."""
    torch.manual_seed(0)
    size, epochs, batch_size = (SMALL[key] for key in ("data.image_size", "train.epochs", "train.batch_size"))
    targets = torch.tensor(_labels(train) > 0).float()
    model = timm.create_model(SMALL["model.name"], pretrained=True, num_classes=targets.shape[1])
    model.to(stock.DEVICE, memory_format=torch.channels_last)
    task = MultiLabelClassificationTask(model, criterion_kwargs={"loss_type": "asl"}, device=stock.DEVICE)
    optimiser = create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.01)
    steps = epochs * -(-len(targets) // batch_size)
    schedule = CosineLRScheduler(optimiser, steps, warmup_t=steps // 10, t_in_epochs=False)
    precision = hardware.fastest_float(stock.DEVICE)
    with torch.autocast(stock.DEVICE.type, precision, precision.itemsize == 2, cache_enabled=False):
        batches = (
            batch
            for _ in range(epochs)
            for batch in stock.batches(train.dataset.location, size, batch_size, True, 0)
        )
        for step, (images, keys) in enumerate(batches):
            schedule.step_update(step)
            task(images.to(stock.DEVICE), targets[keys].to(stock.DEVICE))["loss"].backward()
            optimiser.step()
            optimiser.zero_grad()
        model.eval()
        loader = stock.batches(val.dataset.location, size, 32, False, 0)
        logits, keys = stock.infer(lambda images: model(images.to(stock.DEVICE)).float(), loader)
    yield logits[keys.argsort()]


def _features(stage):
    return normalize(torch.tensor(stage.embeddings.stored).float())


def _labels(stage):
    return stage.dataset.labels.dense(np.arange(len(stage.dataset)))


PEERS = {"zero-shot": zero_shot, "scikit-learn": scikit_learn, "timm": timm_multi_label}
