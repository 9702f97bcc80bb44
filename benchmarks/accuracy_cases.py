"""What the accuracy benchmark runs."""

from typing import NamedTuple

LOSSES = ["ne", "fe", "se", "pasl", "llr", "cse"]
MASKS = ["coco-paper10", "coco-paper50", "coco-class20", "coco-single", "coco-verified"]
MASKS += ["cifar-keep10", "cifar-keep50"]
SHARES = [10, 30, 50, 70, 90]
PLOTS = [["ne", "wne", "fe", "se", "cse"], ["ls", "se-l", "se-i", "se", "cse"]]
VARIANTS = {
    "evidence from ResNet-50": ("cse", {"exposure.backbone": "resnet50.a1_in1k"}),
    "evidence from DINOv2 small": ("cse", {"exposure.backbone": "vit_small_patch14_dinov2.lvd142m"}),
    "neighbours at a recall of 0.95": ("cse", {"exposure.recall": 0.95}),
    "the paper's beta of 5": ("se", {"loss.beta": 5}),
}
"""Changes to the fine-tuned model's loss and settings, each tried on `coco-paper10`."""


class Case(NamedTuple):
    model: str
    """`tuned` (the fine-tuned model), `probe` (a linear classifier on embeddings) or one of `VARIANTS`."""
    labels: str
    loss: str
    seed: int = 0


def cases() -> list[Case]:
    table = [(labels, loss) for labels in MASKS for loss in LOSSES]
    table += [("coco-full", "cse"), ("cifar-full", "cse")]
    headline = [pair for pair in table if pair[0] in ("coco-paper10", "coco-full")]
    plotted = [(f"coco-keep{share}", loss) for share in SHARES for loss in dict.fromkeys(PLOTS[0] + PLOTS[1])]
    return [
        *(Case("tuned", *pair) for pair in table),
        *(Case("tuned", *pair, seed) for seed in (1, 2) for pair in headline),
        *(Case("tuned", f"coco-{mask}", loss) for mask in ("paper10", "verified") for loss in ("se-i", "ls")),
        *(Case(name, "coco-paper10", loss) for name, (loss, _) in VARIANTS.items()),
        *(Case("probe", *pair) for pair in table + plotted),
    ]
