"""Genz's six families of integrands on the unit cube, with exact integrals, and one narrow peak.

Each takes `xp` (NumPy or jax.numpy) and points `x` with coordinates on the last axis. A family's
difficulty is the sum of its coefficients, and is the same in every dimension.
"""

import itertools
import math

import numpy as np
from scipy.special import erf

DIFFICULTY = {
    "oscillatory": 9.0,
    "product peak": 7.25,
    "corner peak": 1.85,
    "gaussian": 7.03,
    "continuous": 20.4,
    "discontinuous": 4.3,
}


def create_integrand(family, dimensions, seed=0):
    """Returns f(xp, x) of `family`, and its exact integral."""
    if family == "narrow peak":
        center = np.linspace(0.3, 0.7, dimensions)
        integral = (0.02**2 * 2 * math.pi) ** (dimensions / 2)
        return lambda xp, x: xp.exp(-xp.square((x - center) / 0.02).sum(-1) / 2), integral
    rng = np.random.default_rng([seed, dimensions])
    c, w = rng.uniform(0.2, 1, dimensions), rng.uniform(0.1, 0.9, dimensions)
    c *= DIFFICULTY[family] / c.sum()
    limits = np.where(np.arange(dimensions) < 2, w, 1)
    corners = np.array(list(itertools.product((0, 1), repeat=dimensions)))
    return {
        "oscillatory": (
            lambda xp, x: xp.cos(2 * math.pi * w[0] + (x * c).sum(-1)),
            np.cos(2 * math.pi * w[0] + c.sum() / 2) * np.prod(2 * np.sin(c / 2) / c),
        ),
        "product peak": (
            lambda xp, x: (1 / (c**-2 + xp.square(x - w))).prod(-1),
            np.prod(c * (np.arctan(c * (1 - w)) + np.arctan(c * w))),
        ),
        "corner peak": (
            lambda xp, x: (1 + (x * c).sum(-1)) ** -(dimensions + 1),
            ((-1.0) ** corners.sum(1) / (1 + corners @ c)).sum()
            / math.factorial(dimensions)
            / c.prod(),
        ),
        "gaussian": (
            lambda xp, x: xp.exp(-xp.square(c * (x - w)).sum(-1)),
            np.prod(math.sqrt(math.pi) / (2 * c) * (erf(c * (1 - w)) + erf(c * w))),
        ),
        "continuous": (
            lambda xp, x: xp.exp(-(c * xp.abs(x - w)).sum(-1)),
            np.prod((2 - np.exp(-c * w) - np.exp(-c * (1 - w))) / c),
        ),
        "discontinuous": (
            lambda xp, x: xp.exp((x * c).sum(-1)) * (x < limits).all(-1),
            np.prod(np.expm1(c * limits) / c),
        ),
    }[family]


CASES = [(family, d) for family in DIFFICULTY for d in (2, 5, 10)] + [("narrow peak", 5)]
