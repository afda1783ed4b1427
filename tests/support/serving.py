"""A module with a model, as an application would have."""

import towline

model = None
counts = towline.ThreadDataRegistry(int)


def load():
    global model
    model = "loaded"


@towline.batched(on="model")
def predict(texts):
    return [f"{model} {text}" for text in texts]
