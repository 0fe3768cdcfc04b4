"""Derive the constants of the maths functions.

    python tools/fit_polynomials.py > refuse/maths/coefficients.py

Each polynomial is a least-squares fit at Chebyshev nodes, reweighted towards the least worst error
(Lawson's method). Its coefficients are rounded one at a time, the later ones making up for it.
"""

from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np

NODES = 120
REWEIGHTINGS = 12
TURN_WORDS = 20
mp.mp.dps = 100


class Fit(NamedTuple):
    """P(v) is to match target(v) on [low, high], where an error counts weight(v) times."""

    meaning: str
    target: Callable
    weight: Callable
    low: float
    high: float
    terms: dict[str, int]  # by dtype


def odd_series(name: str, function: Callable, high: float, **terms: int) -> Fit:
    """A fit, for relative error, of an odd function that starts as x."""

    def target(v):
        return (function(mp.sqrt(v)) / mp.sqrt(v) - 1) / v

    def weight(v):
        return v * mp.sqrt(v) / function(mp.sqrt(v))

    meaning = f"{name}(x) = x + x**3 P(x**2) for |x| <= {high}"
    return Fit(meaning, target, weight, 0, high**2, terms)


def erfc_exponent(low: float, terms: int) -> Fit:
    """A fit for the absolute error of erfc, which is also that of erf.

    Nothing bounds x where it is used: choose a number of terms for which P keeps falling after 4.
    """
    return Fit(
        f"erfc(x) = 2**(x P(x)) for {low} <= x <= 4",
        lambda x: mp.log(mp.erfc(x), 2) / x,
        lambda x: x * mp.erfc(x) * mp.ln2,
        low,
        4,
        {"F32": terms},
    )


def scaled_erfc(t):
    x = 4 * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x) - 1


def erfc_rest(t):
    x = 2 * t / (1 - t)
    return (mp.log(mp.erfc(x) / (1 - t)) + x * x) / t + mp.mpf(21) / 16


FITS = {
    "EXP": Fit(
        "exp(x) = 1 + x + x**2 P(x) for |x| <= 0.347",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / mp.expm1(x),
        -0.347,
        0.347,
        {"F32": 5, "F64": 11},
    ),
    "LOG": Fit(
        "log(1 + x) = x + x**2 P(x) for sqrt(1/2) <= 1 + x <= sqrt(2)",
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: x**2 / mp.log1p(x),
        -0.293,
        0.4143,
        {"F32": 8},
    ),
    "ARCTANH": odd_series("arctanh", mp.atanh, 0.1716, F64=7),
    "ARCTANH_TAIL": Fit(
        "arctanh(x) = x + x**3 / 3 + x**5 P(x**2) for |x| <= 0.1716",
        lambda v: (mp.atanh(mp.sqrt(v)) / mp.sqrt(v) - 1 - v / 3) / v**2,
        lambda v: v**2,
        0,
        0.1716**2,
        {"F32": 3, "F64": 8},
    ),
    "SIN": odd_series("sin", mp.sin, 0.792, F32=3, F64=6),
    "COS": Fit(
        "cos(x) = 1 + x**2 P(x**2) for |x| <= 0.792",
        lambda v: (mp.cos(mp.sqrt(v)) - 1) / v,
        lambda v: v / mp.cos(mp.sqrt(v)),
        0,
        0.792**2,
        {"F32": 4, "F64": 7},
    ),
    "ARCSIN": odd_series("arcsin", mp.asin, 0.5, F32=5, F64=12),
    "ARCTAN": odd_series("arctan", mp.atan, 1, F32=8, F64=20),
    "SINH": odd_series("sinh", mp.sinh, 1, F32=3, F64=7),
    "TANH": odd_series("tanh", mp.tanh, 0.6, F32=4, F64=11),
    "ERF": Fit(
        "erf(x) = x + x P(x**2) for |x| <= 1",
        lambda v: mp.erf(mp.sqrt(v)) / mp.sqrt(v) - 1,
        lambda v: mp.sqrt(v) / mp.erf(mp.sqrt(v)),
        0,
        1,
        {"F32": 6, "F64": 12},
    ),
    "ERFC_EXPONENT": erfc_exponent(1, 5),
    "ROUGH_ERFC_EXPONENT": erfc_exponent(0, 8),
    "ERFC": Fit(
        "erfc(x) = exp(-x**2) (1 + P((x - 4) / (x + 4))) / (1 + 2 x) for 0 <= x <= 28",
        scaled_erfc,
        lambda t: 1,
        -1,
        0.75,
        {"F64": 23},
    ),
    "ERFC_REST": Fit(
        "erfc(x) = (1 - t) exp(t P(t) - 21 t / 16 - x**2) with t = x / (x + 2), for 0 <= x <= 10.1",
        erfc_rest,
        lambda t: t,
        0,
        0.835,
        {"F32": 10},
    ),
    "ROUGH_ERFC": Fit(
        "erfc(x) = exp(-x**2) t P(t) with t = 1 / (1 + x / 2), for 0 <= x <= 10.5",
        lambda t: mp.exp((2 / t - 2) ** 2) * mp.erfc(2 / t - 2) / t,
        lambda t: t / mp.exp((2 / t - 2) ** 2) / mp.erfc(2 / t - 2),
        0.16,
        1,
        {"F32": 7},
    ),
}


def least_squares(columns, wanted, emphasis):
    weighted = [[e * c for e, c in zip(emphasis, column, strict=True)] for column in columns]
    gram = mp.matrix([[mp.fdot(row, column) for column in columns] for row in weighted])
    return list(mp.lu_solve(gram, [mp.fdot(row, wanted) for row in weighted]))


def residuals(columns, wanted, coefficients):
    rows = zip(*columns, strict=True)
    return [w - mp.fdot(row, coefficients) for w, row in zip(wanted, rows, strict=True)]


def solve(fit: Fit, dtype: str):
    """The rounded coefficients, lowest power first, and the worst weighted error."""
    middle, radius = mp.mpf(fit.high + fit.low) / 2, mp.mpf(fit.high - fit.low) / 2
    nodes = [middle + radius * mp.cospi(mp.mpf(2 * k + 1) / (2 * NODES)) for k in range(NODES)]
    columns = [[fit.weight(v) * v**power for v in nodes] for power in range(fit.terms[dtype])]
    wanted = [fit.weight(v) * fit.target(v) for v in nodes]

    emphasis = [1] * NODES
    for _ in range(REWEIGHTINGS):
        errors = residuals(columns, wanted, least_squares(columns, wanted, emphasis))
        emphasis = [e * abs(error) for e, error in zip(emphasis, errors, strict=True)]

    round_ = {"F32": np.float32, "F64": np.float64}[dtype]
    coefficients = []
    for power, column in enumerate(columns):
        coefficient = round_(float(least_squares(columns[power:], wanted, emphasis)[0]))
        wanted = residuals([column], wanted, [float(coefficient)])
        coefficients.append(coefficient)
    return coefficients, max(map(abs, wanted))


def print_rows(items: list[str], per_row: int, indent: int) -> None:
    for start in range(0, len(items), per_row):
        print(" " * indent + ", ".join(items[start : start + per_row]) + ",")


def main() -> None:
    print('"""Written by tools/fit_polynomials.py. Coefficients start at the lowest power."""\n')
    print("from refuse.dtypes import F32, F64\n\n# fmt: off")
    for name, fit in FITS.items():
        print(f"# {fit.meaning}\n{name} = {{")
        for dtype in fit.terms:
            coefficients, error = solve(fit, dtype)
            print(f"    {dtype}: (  # error 2**{float(mp.log(error, 2)):.1f}")
            print_rows([str(c) for c in coefficients], 6 if dtype == "F32" else 3, 8)
            print("    ),")
        print("}\n")

    with mp.workprec(64 * TURN_WORDS + 64):
        bits = int(mp.ldexp(1 / (2 * mp.pi), 64 * (TURN_WORDS - 1)))
    words = [bits >> (64 * k) & (2**64 - 1) for k in reversed(range(TURN_WORDS))]
    print("# 1 / (2 pi) in words of 64 bits. The point comes after the first.")
    print("TURNS_PER_RADIAN = (")
    print_rows([f"0x{word:016X}" for word in words], 4, 4)
    print(")\n# fmt: on")


if __name__ == "__main__":
    main()
