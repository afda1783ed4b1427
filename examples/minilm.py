"""Sentence embeddings from all-MiniLM-L6-v2, through the transformers library.

torch is imported by `load`, so a process that only launches `embed` never pays for it.
"""

import logging
import os
from itertools import islice
from pathlib import Path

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


def embed_each(requests: list[list[str]]) -> list[list[list[float]]]:
    """`embed` for several requests at once."""
    vectors = iter(embed([text for texts in requests for text in texts]))
    return [list(islice(vectors, len(texts))) for texts in requests]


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
