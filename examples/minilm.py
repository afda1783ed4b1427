"""Sentence embeddings from all-MiniLM-L6-v2: a BERT encoder, then a mean over the tokens.

torch is imported by `load`, so a process that only launches `embed` never pays for it.
"""

import json
import logging
import os
from pathlib import Path

import towline

NAME = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
MOST_TOKENS = 256  # what the model was trained for

log = logging.getLogger("minilm")
model = None


def download() -> str:
    """The folder of the model's files, which are fetched the first time."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    paths = [try_to_load_from_cache(NAME, name) for name in FILES]
    if not all(isinstance(path, str) for path in paths):
        paths = [hf_hub_download(NAME, name) for name in FILES]
    return str(Path(paths[0]).parent)


def load(folder: str) -> None:
    """Load the model into this process. It is a pool's initializer."""
    global model
    model = Encoder(Path(folder))


def embed(texts: list[str]) -> list[list[float]]:
    """A unit vector for each text. The grad mode is the caller's."""
    vectors = model(texts)
    log.info(
        "worker %d embedded %d texts, inference mode %s",
        os.getpid(),
        len(texts),
        vectors.is_inference(),
    )
    return vectors.tolist()


class Encoder:
    def __init__(self, folder: Path) -> None:
        from safetensors.torch import load_file
        from tokenizers import Tokenizer

        self.config = json.loads((folder / "config.json").read_text())
        self.weights = load_file(folder / "model.safetensors")
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.enable_truncation(MOST_TOKENS)
        self.tokenizer.enable_padding()

    def __call__(self, texts):
        import torch

        encodings = self.tokenizer.encode_batch(texts)
        ids = torch.tensor([encoding.ids for encoding in encodings])
        real = torch.tensor([encoding.attention_mask for encoding in encodings], dtype=torch.bool)
        x = self.weights["embeddings.word_embeddings.weight"][ids]
        x = x + self.weights["embeddings.position_embeddings.weight"][: ids.shape[1]]
        x = x + self.weights["embeddings.token_type_embeddings.weight"][0]
        x = self.norm("embeddings", x)
        for index in range(self.config["num_hidden_layers"]):
            towline.checkpoint()  # if the client has left, stop here
            x = self.layer(f"encoder.layer.{index}", x, real)
        return torch.nn.functional.normalize((x * real[..., None]).sum(1))

    def layer(self, name, x, real):
        from torch.nn.functional import gelu, scaled_dot_product_attention

        heads = self.config["num_attention_heads"], -1
        query, key, value = (
            self.linear(f"{name}.attention.self.{part}", x).unflatten(-1, heads).transpose(1, 2)
            for part in ("query", "key", "value")
        )
        mixed = scaled_dot_product_attention(query, key, value, real[:, None, None])
        mixed = self.linear(f"{name}.attention.output.dense", mixed.transpose(1, 2).flatten(2))
        x = self.norm(f"{name}.attention.output", x + mixed)
        wide = gelu(self.linear(f"{name}.intermediate.dense", x))
        return self.norm(f"{name}.output", x + self.linear(f"{name}.output.dense", wide))

    def linear(self, name, x):
        from torch.nn.functional import linear

        return linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def norm(self, name, x):
        from torch.nn.functional import layer_norm

        scale, shift = (self.weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return layer_norm(x, x.shape[-1:], scale, shift, self.config["layer_norm_eps"])
