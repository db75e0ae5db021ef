"""Ratio of hit-or-miss variances, independent to Sobol points: python -m benchmarks.sobol_gain."""

import jax
import numpy as np
from scipy.integrate import quad

import mcvae
from experiments.support.integrands import INTEGRANDS

POINT_COUNT, REPEAT_COUNT = 2**20, 400

if __name__ == "__main__":
    for name, (f, a, b, c) in INTEGRANDS.items():

        def estimate_area(key, f=f, box=(a, b, c)):
            return mcvae.hit_or_miss(key, f, *box, POINT_COUNT, mcvae.samplers.sobol).value

        keys = jax.random.split(jax.random.key(0), REPEAT_COUNT)
        areas = np.array(jax.lax.map(estimate_area, keys), float)
        exact = quad(f, a, b, epsrel=1e-7, full_output=True)[0]
        squared_error = mcvae.average((areas - exact) ** 2)
        gain = exact * (c * (b - a) - exact) / POINT_COUNT / squared_error.value
        print(f"{name}: {gain:.0f} +/- {gain * squared_error.stderr / squared_error.value:.0f}")
