"""What a primitive costs, roughly, in vector instructions."""

_COSTS = {"div": 4, "sqrt": 6, "hypot": 14, "exp": 18, "tanh": 22, "expm1": 22, "log": 30}
_COSTS |= {"log2": 32, "asin": 32, "acos": 32, "log1p": 40, "atan2": 40, "erf": 45}
_COSTS |= dict.fromkeys(["sin", "cos", "pow", "fmod", "quot", "rem"], 120)
_COSTS |= dict.fromkeys(["constant", "scalar", "reduce", "copy"], 0)


def cost_of(primitive: str) -> int:
    return _COSTS.get(primitive, 1)
