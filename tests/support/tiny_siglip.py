"""A vision-language model in open_clip's format, with random weights, that runs in milliseconds."""

import json

import open_clip
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from launcher.drawings import COLOURS, SHAPES

WORDS = ["<pad>", "<eos>", "<unk>", "a", "photo", "of", "containing", *COLOURS, *SHAPES]
MODEL = {
    "embed_dim": 96,
    "vision_cfg": {
        "image_size": 160,
        "timm_model_name": "test_vit3",
        "timm_pool": "map",
        "timm_proj": "none",
    },
    "text_cfg": {
        "context_length": 12,
        "vocab_size": len(WORDS),
        "tokenizer_kwargs": {"clean": "canonicalize"},
        "width": 32,
        "heads": 2,
        "layers": 1,
        "no_causal_mask": True,
        "proj_bias": True,
        "pool_type": "last",
    },
}


def write(folder):
    """Returns its name."""
    torch.manual_seed(0)
    save_file(open_clip.CustomTextCLIP(**MODEL).state_dict(), folder / "open_clip_model.safetensors")
    config = {
        "model_cfg": MODEL | {"custom_text": True},
        "preprocess_cfg": {"mean": [0.4] * 3, "std": [0.3] * 3},
    }
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return f"local-dir:{folder}"
