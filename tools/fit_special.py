"""Fits the polynomials of `refuse/graph/special.py`.

python -m tools.fit_special > refuse/graph/fits.py
"""

import textwrap

import mpmath as mp
import numpy as np

HEAD = '''"""The polynomials of `special.py`, as `python -m tools.fit_special` writes them."""

from typing import NamedTuple


class Fit(NamedTuple):
    """A polynomial in the distance from `centre`, with its highest power first."""

    centre: float
    coefficients: tuple[float, ...]


# fmt: off'''


def erfinv_ratio(w):
    """erfinv(y) / y, where w = -log(1 - y * y)."""
    y = mp.sqrt(-mp.expm1(-w))
    if w < 10:
        return mp.erfinv(y) / y
    return mp.findroot(lambda t: mp.log(mp.erfc(t) * (1 + y)) + w, mp.sqrt(w)) / y


def erfinv_tail(u):
    """That ratio over sqrt(w), where u = 1 / sqrt(w)."""
    return erfinv_ratio(u**-2) * u


def lgamma_ratio(r):
    return mp.loggamma(2 + r) / r


def show(name, dtype, function, low, high):
    """Prints the shortest fit that is within a quarter of an epsilon of the function."""
    centre = round((low + high) * 32) / 64
    least = min(abs(function(mp.mpf(end))) for end in (low + 1e-9, high))
    for count in range(4, 40):
        span = [low - centre, high - centre]
        nodes = [mp.cospi((k + mp.mpf(0.5)) / count) for k in range(count)]
        points = [(span[0] + span[1] + t * (span[1] - span[0])) / 2 for t in nodes]
        powers = mp.matrix([[p**k for k in reversed(range(count))] for p in points])
        terms = list(mp.lu_solve(powers, [function(centre + p) for p in points]))
        probes = [mp.mpf(p) for p in np.linspace(span[0] + 1e-9, span[1], 24)]
        error = max(abs(mp.polyval(terms, p) - function(centre + p)) for p in probes)
        if error < least * float(np.finfo(dtype).eps) / 4:
            break
    numbers = ", ".join(str(dtype(float(term))) for term in terms)
    lines = textwrap.fill(f"{numbers},", 100, initial_indent="    ", subsequent_indent="    ")
    print(f"{name} = Fit({centre}, (\n{lines}\n))")


if __name__ == "__main__":
    mp.mp.dps = 80
    print(HEAD)
    show("ERFINV_32", np.float32, erfinv_ratio, 0, 6.25)
    show("ERFINV_TAIL_32", np.float32, erfinv_tail, 0.098, 0.4)
    show("LGAMMA_32", np.float32, lgamma_ratio, -0.7, 0.3)
    show("ERFINV_64", np.float64, erfinv_ratio, 0, 6.25)
    show("ERFINV_TAIL_64", np.float64, erfinv_tail, 1 / 6, 0.4)
    show("ERFINV_FAR_64", np.float64, erfinv_tail, 0.0366, 1 / 6)
    show("LGAMMA_64", np.float64, lgamma_ratio, -0.7, 0.3)
    print("# fmt: on")
