"""Writes the fuser's `coefficients.py`: Chebyshev fits with the fewest terms that will do."""

import textwrap
from pathlib import Path

import mpmath as mp

mp.mp.dps = 150
ULP = {4: 2.0**-24, 8: 2.0**-53}
ERF_END, ERF_CENTRE = {4: 4.0, 8: 6.0}, 0.625
TINY = mp.mpf(10) ** -25


def fit(fn, interval, weight):
    """For each precision, terms whose error, times `weight`, is under a quarter of an ULP."""
    found = {}
    for size, ulp in ULP.items():
        ends = interval(size) if callable(interval) else interval
        for count in range(2, 40):
            terms, error = mp.chebyfit(lambda x: fn(x + TINY), ends, count, error=True)
            if error * weight < ulp / 4:
                found[size] = tuple(map(float, terms))
                break
    return found


def parts(value, *bits):
    found = []
    for count in bits:
        with mp.workprec(count):
            found.append(float(+value))
        value -= found[-1]
    return tuple(found)


def of_root(fn):
    return lambda z: fn(mp.sqrt(z))


def erf_far(t):
    x = 1 / (t + ERF_CENTRE)
    return mp.erfc(x) * mp.exp(x * x)


HALF, ANGLE = mp.log(2) / 2, [0, (mp.pi / 4) ** 2]
TABLES = {
    "EXP": fit(lambda r: (mp.exp(r) - 1 - r) / r**2, [-HALF, HALF], 0.12),
    "LOG": fit(of_root(lambda s: (2 * mp.atanh(s) - 2 * s) / s**3), [0, 0.0295], 0.015),
    "SIN": fit(of_root(lambda r: (mp.sin(r) - r) / r**3), ANGLE, 0.7),
    "COS": fit(of_root(lambda r: (mp.cos(r) - 1 + r * r / 2) / r**4), ANGLE, 0.55),
    "ATAN": fit(of_root(lambda t: (mp.atan(t) - t) / t**3), [0, 0.25], 0.27),
    "ASIN": fit(of_root(lambda x: (mp.asin(x) - x) / x**3), [0, 0.25], 0.5),
    "ERF_NEAR": fit(of_root(lambda x: mp.erf(x) / x - 1), [0, 1], 1),
    "ERF_FAR": fit(erf_far, lambda size: [1 / ERF_END[size] - ERF_CENTRE, 1 - ERF_CENTRE], 0.37),
    "ERF_END": ERF_END,
    "ERF_CENTRE": ERF_CENTRE,
    "LN2_FLOAT32": parts(mp.log(2), 15, 24),
    "LN2_FLOAT64": parts(mp.log(2), 41, 53),
    "HALF_PI": parts(mp.pi / 2, 33, 33, 53),
}
HEADER = '"""Written by `tools/fit_coefficients.py`. Highest term first."""\n\n# fmt: off\n'


def assignment(name, value):
    if not isinstance(value, dict) or name == "ERF_END":
        return f"{name} = {value!r}\n"
    rows = [f"    {size}: {terms}," for size, terms in value.items()]
    wrapped = [textwrap.fill(row, 100, subsequent_indent=" " * 8) for row in rows]
    return "\n".join([f"{name} = {{", *wrapped, "}\n"])


target = Path(__file__).parent.parent / "runtime" / "fusion" / "codegen" / "coefficients.py"
target.write_text(HEADER + "".join(assignment(*table) for table in TABLES.items()))
