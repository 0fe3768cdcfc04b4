"""The ufuncs of `scipy.special`, which is never imported here.

Those that are named after an op, such as `erf` and `log1p`, need no entry.
"""

import math
import sys
from collections.abc import Callable

import numpy as np

from refuse.graph import formulas, special
from refuse.graph.build import equal, where
from refuse.ir import Node, pointwise

UFUNCS = "scipy.special._ufuncs"  # in SciPy's array API mode, the public names are wrappers

_FORMULAS: dict[str, Callable[..., Node]] = {
    "entr": special.entropy,
    "erfcinv": special.erfcinv,
    "erfinv": special.erfinv,
    "exp10": lambda x: pointwise("power", 10, x),
    "expit": formulas.sigmoid,
    "gammaln": lambda x: where(equal(x, -math.inf), x, special.lgamma(x)),
    "kl_div": special.kl_divergence,
    "log_expit": special.log_sigmoid,
    "log_ndtr": special.log_normal_cdf,
    "logit": special.logit,
    "ndtr": special.normal_cdf,
    "ndtri": special.normal_quantile,
    "rel_entr": special.relative_entropy,
    "xlog1py": special.xlog1py,
    "xlogy": special.xlogy,
}


def formula_of(ufunc: np.ufunc) -> Callable[..., Node] | None:
    """None for any other ufunc, even if it has the name of one of these."""
    name = ufunc.__name__
    if name not in _FORMULAS:
        return None
    homes = map(sys.modules.get, ("scipy.special", UFUNCS))
    return _FORMULAS[name] if any(getattr(home, name, None) is ufunc for home in homes) else None
