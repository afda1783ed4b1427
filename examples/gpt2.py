"""Text from distilgpt2, a token at a time, through the transformers library."""

from collections.abc import Iterator

NAME = "distilbert/distilgpt2"
MOST_TOKENS = 512  # of a prompt, and again of what follows it: half the model's context each

tokenizer = model = None


def load(folder: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    global tokenizer, model
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def generate(prompt: str, max_tokens: int) -> Iterator[str]:
    """The likeliest continuation."""
    ids = tokenizer(prompt, return_tensors="pt").input_ids[:, -MOST_TOKENS:]
    cache, unsent = None, []
    for _ in range(max_tokens):
        output = model(ids, cache=cache, logits_to_keep=1)
        ids, cache = output.logits.argmax(-1), output.cache
        if ids.item() == tokenizer.eos_token_id:
            return
        unsent.append(ids.item())
        text = tokenizer.decode(unsent)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # a character can take several tokens
            unsent.clear()
            yield text
