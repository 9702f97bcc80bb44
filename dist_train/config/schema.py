"""Every setting, its default and its meaning."""

import importlib.util
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, field_validator

Count = Annotated[int, Field(ge=1)]
CountOrZero = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Pixels = Annotated[int, Field(ge=16, le=4096)]
MAX_NEIGHBOURS = 1024
SIGLIP2 = "hf-hub:timm/ViT-B-16-SigLIP2"


def _away_from_zero(temperature: float) -> float:
    if abs(temperature) < 0.01:
        raise ValueError("should be at least 0.01 away from 0, because logits are divided by it")
    return temperature


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class DataConfig(Section):
    train: str | None = None
    """The data set to train on: a folder or URL that `softexposure shard` wrote."""
    val: str | None = None
    """The data set to score the model on."""
    image_size: Pixels = 224
    """Side of the square that the model sees, in pixels."""
    min_crop_area: Annotated[float, Field(gt=0, le=1)] = 0.7
    """The least share of an image that a training crop covers. 1 where only a ViT's pooling learns."""
    flip: bool = True
    """Mirror half of the training images. False where only a ViT's pooling learns."""
    workers: CountOrZero | None = None
    """Loader processes a rank. Default: none on a CPU, the rank's spare cores (up to 16) on a GPU."""
    decode: Literal["host", "device"] = "host"
    """`device` decodes and crops with nvJPEG, without workers: for hosts with few cores a GPU."""
    cache_dir: str | None = None
    """A local folder that keeps images read from remote data sets."""
    cache_gb: Positive = 100.0
    """Size cap of `data.cache_dir`."""


class ModelConfig(Section):
    name: str = SIGLIP2
    """Any timm model, or a SigLIP model in open_clip's format, whose image tower is then trained."""
    pretrained: bool = True
    """Start from the model's pretrained weights."""
    weights: str | None = None
    """A local weights file to start from instead."""
    frozen: Share | None = None
    """The share of the model's stages, from the stem on, that keep their weights. Default: by data size."""


class LossConfig(Section):
    name: str = "cse"
    """What to do about unknown labels. docs/method.md describes the losses."""
    positive_weight: Positive = 1.0
    """Weight of known positives, in any loss."""
    beta: Annotated[float, Field(ge=0, le=50)] | None = None
    """`se`: how fast a temperature grows as evidence comes closer. Default: 10, and 5 for `se-i`."""
    gamma: Annotated[float, Field(gt=-1, lt=1)] = 0.0
    """`se`: added to every temperature. At 1 or -1 a temperature could reach 0."""
    temperature: Annotated[float, AfterValidator(_away_from_zero)] = -2.0
    """`ls`: the temperature of all unknowns."""
    weighting: Literal["line", "inverse"] = "line"
    """`wne`: an image with a share r of known labels weighs 5.45 - 4.45r, or 1/r."""
    unknown_focus: Annotated[float, Field(ge=0)] = 2.0
    """`pasl`: the focusing exponent of unknowns."""
    ignored_per_image: Annotated[float, Field(ge=0, le=1000)] = 1.0
    """`pasl`: how many of a batch's likeliest unknowns are ignored, for each image in it."""
    max_prior: Share = 0.5
    """`pasl`: unknowns of a class that is estimated to be in more of the images are ignored."""
    rejection_growth: Share = 0.005
    """`llr`: how much the rejected share of a batch's entries grows each epoch."""


class ExposureConfig(Section):
    backbone: str = SIGLIP2
    """The frozen model behind the evidence, named like `model.name`. Only SigLIP reads class names."""
    weights: str | None = None
    """A local weights file for the backbone, instead of its pretrained weights."""
    image_size: Pixels = 224
    """Side of the square that the backbone sees, in pixels."""
    names: bool = True
    """Use the classes' names and descriptions as evidence, as far as the labels bear them out."""
    k: Annotated[int, Field(ge=1, le=MAX_NEIGHBOURS)] = 10
    """Neighbours of each image."""
    metric: Literal["cosine", "euclidean"] = "cosine"
    """The distance, between embeddings of unit length, that temperatures are made from."""
    centre: bool | None = None
    """Subtract the mean embedding before scaling to unit length. Default: for all but `se`."""
    recall: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of true neighbours that a CPU must find. Default: 1, and 0.95 above 200,000 images."""
    search: Literal["auto", "faiss", "torch"] = "auto"
    """The back end of exact search. Both give the same neighbours."""
    actors: Annotated[int, Field(ge=0, le=1024)] = 0
    """Cut the index into this many slices, each held by a Ray actor. With 0, each rank holds it whole."""
    ray_address: str | None = None
    """HOST:PORT of the Ray cluster for the actors. Default: a private Ray on loopback."""
    actor_gpus: Share | None = None
    """The share of a GPU that an actor claims. Default: the free GPUs, divided among the actors."""
    faiss_scratch_mb: Count = 256
    """Cap on the GPU memory that FAISS reserves beside a slice."""
    cache_dir: str | None = None
    """Where embeddings and neighbours are kept. Default: $SOFTEXPOSURE_CACHE or ~/.cache/softexposure."""


class EngineConfig(Section):
    name: Literal["ddp", "deepspeed"] = "ddp"
    """How ranks share the work of a step."""
    zero_stage: Annotated[int, Field(ge=1, le=3)] = 2
    """`deepspeed`: ranks divide the optimiser's state (1), also the gradients (2), also the weights (3)."""
    activation_checkpointing: bool = False
    """Compute activations again in the backward pass instead of keeping them, to save memory."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to compute."""
    precision: Literal["auto", "bfloat16", "float16", "float32", "int8"] = "auto"
    """`auto`: bfloat16 if native, else float16 on a GPU. On an x86 CPU without AMX, int8 for a frozen ViT."""
    compile: bool | None = None
    """Run the model through torch.compile. Default: on a GPU under DDP, from a million images a rank."""
    timeout_seconds: Annotated[float, Field(ge=2, le=86_400)] = 1200.0
    """How long a rank waits for the others within a step, or for a sign of life at any other time."""

    @field_validator("compile")
    @classmethod
    def _only_under_ddp(cls, wanted: bool | None, info: ValidationInfo) -> bool | None:
        if wanted and info.data.get("name") == "deepspeed":
            raise ValueError("needs engine.name=ddp")
        return wanted


class TrainConfig(Section):
    epochs: Count = 10
    """Passes over the training set. From 2 to 20, by its size, where only a ViT's pooling learns."""
    batch_size: Annotated[int, Field(ge=1, le=1 << 20)] | None = None
    """Images a step, over all ranks. Default: by the data set's size and the number of ranks."""
    micro_batch_size: Count = 128
    """The most images that a rank computes at once. Beyond that, it accumulates gradients."""
    learning_rate: Positive | None = None
    """The peak learning rate of AdamW. Default: by data size and kind of model."""
    head_learning_rate: Positive | None = None
    """The classifier's peak learning rate. Default: by data size."""
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.15
    """The share of steps in which the learning rate rises, before it falls along a cosine."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    """Decoupled weight decay, for all but biases and normalisation layers."""
    max_grad_norm: Positive | None = None
    """Scale a step's gradient down to this norm where it is larger. Default: no clipping."""
    pairing: Share = 0.0
    """The share of steps that join each image's cached tokens with another's. 0.5 where they are cached."""
    seed: Annotated[int, Field(ge=0, lt=1 << 63)] = 0
    """Decides the order of samples, their augmentation and the new weights."""
    validate_every_epochs: CountOrZero = 1
    """How often to score `data.val`. With 0, only at the end."""


class CheckpointConfig(Section):
    every_steps: Count | None = None
    """Save every so many steps, besides by the clock."""
    every_minutes: Positive = 10.0
    """Save when the last checkpoint is this old."""
    keep: Annotated[int, Field(ge=2)] = 2
    """How many of the newest checkpoints stay."""


class RunConfig(Section):
    dir: str | None = None
    """The run folder. The same command again resumes it."""
    wandb_project: str | None = None
    """Also log to this Weights & Biases project. Its client reads the WANDB_* variables."""
    mlflow_experiment: str | None = None
    """Also log to this MLflow experiment, at MLFLOW_TRACKING_URI."""

    @field_validator("wandb_project", "mlflow_experiment")
    @classmethod
    def _has_its_client(cls, name: str | None, info: ValidationInfo) -> str | None:
        client = str(info.field_name).partition("_")[0]
        if name and not importlib.util.find_spec(client):
            raise ValueError(f"needs the package {client}: install the `{client}` extra")
        return name


class Config(Section):
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    exposure: ExposureConfig = ExposureConfig()
    engine: EngineConfig = EngineConfig()
    train: TrainConfig = TrainConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    run: RunConfig = RunConfig()

    def flat(self) -> dict[str, Any]:
        """Values by dotted key."""
        return {f"{name}.{key}": value for name, section in self for key, value in section}

    def given(self) -> dict[str, Any]:
        """The values that were set, as opposed to left at their defaults, by dotted key."""
        sections = self.model_dump(exclude_unset=True)
        return {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}


# Settings that say where and how fast a run is computed, and so may change when it resumes.
# The training set is compared by its content instead of its path.
FREE_ON_RESUME = (
    "data.train",
    "data.val",
    "data.workers",
    "data.decode",
    "data.cache_",
    "exposure.search",
    "exposure.actor",
    "exposure.ray_address",
    "exposure.faiss_scratch_mb",
    "exposure.cache_dir",
    "engine.name",
    "engine.zero_stage",
    "engine.activation_checkpointing",
    "engine.compile",
    "engine.device",
    "engine.timeout_seconds",
    "train.micro_batch_size",
    "train.validate_every_epochs",
    "checkpoint.",
    "run.",
)

# Settings that may differ between the hosts of one job. Data sets are compared by their content.
PER_HOST = (
    "data.train",
    "data.val",
    "data.workers",
    "data.cache_",
    "model.weights",
    "exposure.weights",
    "exposure.ray_address",
    "exposure.cache_dir",
    "run.dir",
)
