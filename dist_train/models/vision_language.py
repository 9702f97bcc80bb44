"""Vision-language models in open_clip's format whose image tower is a timm ViT, such as SigLIP 2.

SigLIP is Zhai et al. (2023), and SigLIP 2 is Tschannen et al. (2025).
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from safetensors import safe_open
from torch import Tensor

from dist_train.runtime import hardware
from dist_train.runtime.files import read_json
from sharding.errors import UserError

HUB, LOCAL = "hf-hub", "local-dir"
CONFIG, WEIGHTS, TOKENIZER = "open_clip_config.json", "open_clip_model.safetensors", "tokenizer.json"


@dataclass(frozen=True)
class VisionLanguageModel:
    name: str
    """hf-hub:OWNER/MODEL or local-dir:FOLDER."""
    config: dict[str, Any]

    def timm_arguments(self) -> dict[str, Any]:
        """For `timm.create_model`, to build the image tower without its weights."""
        overlay = {key: tuple(self.config["preprocess_cfg"][key]) for key in ("mean", "std")}
        return {
            "model_name": self.config["model_cfg"]["vision_cfg"]["timm_model_name"],
            "global_pool": "map",
            "pretrained_cfg_overlay": overlay,
        }

    def file(self, name: str) -> Path:
        try:
            return _fetch(self.name, name)
        except (OSError, EntryNotFoundError, HfHubHTTPError) as error:
            raise UserError(
                f"Cannot get {name} of {self.name}: {str(error).splitlines()[0]}\n"
                "It needs huggingface.co once, or a copy of the model's files as local-dir:FOLDER."
            ) from None

    def weights(self, prefix: str) -> dict[str, Tensor]:
        """One tower's, without `prefix`. They are memory-mapped, so an unused word costs no memory."""
        with safe_open(self.file(WEIGHTS), "pt") as file:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            return {name.removeprefix(prefix): file.get_tensor(name) for name in names}

    def text_encoder(self, device: torch.device, precision: torch.dtype) -> Callable[[Sequence[str]], Tensor]:
        """A function from texts to [texts, D] float32 unit vectors."""
        import open_clip
        from open_clip.tokenizer import get_clean_fn
        from tokenizers import Tokenizer

        settings = self.config["model_cfg"]
        with torch.device("meta"):
            tower = open_clip.CustomTextCLIP(
                settings["embed_dim"], settings["vision_cfg"], settings["text_cfg"]
            ).text.eval()
        tower.load_state_dict(self.weights("text."), assign=True)
        tower.to(device)
        # open_clip's own tokenizer needs transformers, and asks the hub for a file that these models lack.
        tokenizer = Tokenizer.from_file(str(self.file(TOKENIZER)))
        tokenizer.enable_truncation(tower.context_length)
        tokenizer.enable_padding(length=tower.context_length)
        clean = get_clean_fn(settings["text_cfg"].get("tokenizer_kwargs", {}).get("clean", "whitespace"))

        @torch.no_grad()
        def encode(texts: Sequence[str]) -> Tensor:
            tokens = [encoding.ids for encoding in tokenizer.encode_batch(list(map(clean, texts)))]
            with hardware.autocast(device, precision):
                return torch.nn.functional.normalize(tower(torch.tensor(tokens, device=device)).float())

        return encode


def find(name: str) -> VisionLanguageModel | None:
    """The vision-language model that `name` stands for, or None if it stands for one of timm's."""
    if name.partition(":")[0] not in (HUB, LOCAL):
        return None
    try:
        config = read_json(_fetch(name, CONFIG))
    except (OSError, ValueError, EntryNotFoundError, HfHubHTTPError):  # timm tries next, and names the cause.
        return None
    vision, text = (config.get("model_cfg", {}).get(tower, {}) for tower in ("vision_cfg", "text_cfg"))
    if (vision.get("timm_pool"), vision.get("timm_proj")) != ("map", "none") or not text.get(
        "no_causal_mask"
    ):
        raise UserError(f"{name} is an open_clip model, but not of the SigLIP family. Give one that is.")
    return VisionLanguageModel(name, config)


def _fetch(model: str, name: str) -> Path:
    source, _, place = model.partition(":")
    if source == LOCAL:
        return Path(place, name).expanduser().resolve(strict=True)
    return _download(place, name)


@functools.cache
def _download(place: str, name: str) -> Path:
    repository, _, revision = place.partition("@")
    return Path(hf_hub_download(repository, name, revision=revision or None))
