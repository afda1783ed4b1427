"""Sentence embeddings from all-MiniLM-L6-v2, through the transformers library.

torch is imported by `load`, so a process that only launches `embed` never pays for it.
"""

import logging
import os
from pathlib import Path
from typing import NamedTuple

import towline

NAME = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
MOST_TOKENS = 256  # what the model was trained for
MOST_TEXTS = 64  # in one pass, which bounds its memory

log = logging.getLogger("minilm")
model = None


def download(name: str = NAME) -> str:
    """The folder of a model's files, which are fetched the first time."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    paths = [try_to_load_from_cache(name, file) for file in FILES]
    if not all(isinstance(path, str) for path in paths):
        paths = [hf_hub_download(name, file) for file in FILES]
    return str(Path(paths[0]).parent)


def load(folder: str) -> None:
    """Load the model into this process. It is for a pool's `preload` or `initializer`."""
    global model
    model = Encoder(Path(folder))


class Embedded(NamedTuple):
    vectors: list[list[float]]
    worker: int
    is_inference: bool

    def logged(self) -> list[list[float]]:
        text = "worker %d embedded %d texts, inference mode %s"
        log.info(text, self.worker, len(self.vectors), self.is_inference)
        return self.vectors


def embed(texts: list[str]) -> list[list[float]]:
    """A unit vector for each text. The grad mode is the caller's."""
    return embed_each([texts])[0].logged()


def embed_each(requests: list[list[str]]) -> list[Embedded]:
    """The same for a batch of requests. It has no request's id, so each logs its own line."""
    vectors = model([text for texts in requests for text in texts])
    if len(requests) > 1:
        log.info("worker %d ran %d requests together", os.getpid(), len(requests))
    parts = vectors.split([len(texts) for texts in requests])
    return [Embedded(part.tolist(), os.getpid(), vectors.is_inference()) for part in parts]


class Encoder:
    def __init__(self, folder: Path) -> None:
        from transformers import AutoModel, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.bert = AutoModel.from_pretrained(folder).requires_grad_(False)
        for layer in self.bert.encoder.layer:  # if all its clients have left, a batch stops here
            layer.register_forward_pre_hook(lambda *_: towline.checkpoint())

    def __call__(self, texts):
        import torch

        starts = range(0, len(texts), MOST_TEXTS)
        sums = [self.sum_tokens(texts[start : start + MOST_TEXTS]) for start in starts]
        return torch.nn.functional.normalize(torch.cat(sums))

    def sum_tokens(self, texts):
        tokens = self.tokenizer(
            texts, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt"
        )
        return (self.bert(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)
