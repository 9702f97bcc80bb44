"""What the accuracy benchmark runs."""

from typing import NamedTuple

RESNET = "resnet18.a1_in1k"
SMALL = {"model.name": RESNET, "data.image_size": 128, "train.epochs": 4, "train.batch_size": 50}
MODELS = {
    "default": {},
    "nameless": {"exposure.names": False},
    "distilled": SMALL,
    "resnet": SMALL | {"exposure.backbone": RESNET},
    "resnet50": dict.fromkeys(["model.name", "exposure.backbone"], "resnet50.a1_in1k"),
    "probe": SMALL | {"exposure.backbone": RESNET, "engine.device": "cpu"},
}
"""Settings. A `probe` is a linear classifier on the backbone's embeddings. The other models are `peers`."""
MASKS = [f"coco-{name}" for name in ("paper10", "paper50", "class20", "single", "verified", "none", "full")]
MASKS += ["fashion-positives20", "fashion-none", "fashion-full", "cifar-keep10"]
SELECTED = [f"coco-{name}" for name in ("obvious", "likeliest1", "late", "person", "merged")]
SELECTED += ["fashion-suggested1"]
"""Labels as people make them, which `accuracy_labels` makes from the samples."""
TARGETS = [
    "coco-paper10",
    "coco-class20",
    "coco-single",
    "coco-verified",
    "coco-keep90",
    "fashion-positives20",
    "cifar-keep10",
]
TARGETS += SELECTED
ROUNDS = {
    "coco-likeliest": "coco-paper10",
    "fashion-suggested": "fashion-positives20",
    "coco-taught": "coco-paper10",
    "fashion-taught": "fashion-positives20",
    "coco-uncertain": "coco-paper10",
    "fashion-uncertain": "fashion-positives20",
}
"""Ways to choose five rounds of answers, and the labels that each starts from.

`likeliest` is the top 1,000 over all classes. The rest are 300 a round: `suggest --likeliest`, `suggest`,
and the scores nearest to 0.5.
"""
LIKELIEST = ["coco-likeliest", "fashion-suggested"]
RANDOM = {"coco-random": ("coco-paper10", 15_000), "fashion-random": ("fashion-positives20", 4500)}
RENAMED = ["coco-paper10", "fashion-positives20"]
PEER_LOSSES = ["ne", "fe", "pasl", "llr"]
SHARES = [10, 30, 50, 70, 90]
PLOTS = [["ne", "wne", "fe", "se", "cse"], ["ls", "se-l", "se-i", "se", "cse"]]
INNER = ".inner"
"""After a source's name: four fifths of its training images, scored on the other fifth."""
TUNED_ON = [f"coco{INNER}-paper10", f"fashion{INNER}-positives20", f"cifar{INNER}-keep10"]
SEEDS = range(3)


class Case(NamedTuple):
    model: str
    """A key of `MODELS` or a peer, and then any key=value words."""
    labels: str
    loss: str = "cse"
    seed: int = 0


def rounds(name: str) -> list[str]:
    return [ROUNDS[name], *(f"{name}{number}" for number in range(1, 6))]


def trials(models: list[str]) -> list[Case]:
    return [Case(model, labels, seed=seed) for seed in SEEDS for model in models for labels in TUNED_ON]


def cases() -> dict[str, list[Case]]:
    """By table."""
    partial = [labels for labels in MASKS if not labels.endswith(("none", "full"))]
    plotted = dict.fromkeys(PLOTS[0] + PLOTS[1])
    return {
        "default": [Case("default", labels, seed=seed) for seed in SEEDS for labels in MASKS]
        + [Case("zero-shot", labels) for labels in MASKS]
        + [Case("scikit-learn", labels) for labels in MASKS if not labels.endswith("none")],
        "peers": [Case("default", labels, loss) for loss in ("llr", "pasl") for labels in partial],
        "names": [Case("nameless", labels) for labels in RENAMED]
        + [Case("default", labels + how) for labels in RENAMED for how in ("+shuffled", "+codes")],
        "small": [Case(model, "coco-paper10") for model in ("distilled", "resnet", "timm")]
        + [Case("resnet", "coco-paper10", "llr"), Case("resnet", "coco-full")]
        + [Case(model, "textures-keep20") for model in ("default", "resnet50")],
        "targets": [Case("default", labels, loss) for labels in TARGETS for loss in ("cse", *PEER_LOSSES)],
        "probes": [Case("probe", labels, loss) for labels in TARGETS for loss in ("cse", *PEER_LOSSES)],
        "rounds": [
            Case(model, labels)
            for model in ("default", "probe")
            for name in ROUNDS
            for labels in rounds(name)
        ],
        "seeds": [
            Case("default", labels, seed=seed)
            for seed in SEEDS
            for name in LIKELIEST
            for labels in rounds(name)
        ],
        "random": [Case("default", labels) for labels in RANDOM],
        "paper": [Case("probe", f"coco-keep{share}", loss) for share in SHARES for loss in plotted],
    }
