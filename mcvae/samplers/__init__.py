"""Samplers of the unit cube. Each point is marginally uniform, so every sampler is unbiased.

>>> import jax
>>> sobol(jax.random.key(0), 8, (3, 20)).shape  # 8 draws, 3 examples, 20 dimensions
(8, 3, 20)
"""

from mcvae.samplers.base import Sampler, group_size
from mcvae.samplers.basic import antithetic, iid, latin_hypercube
from mcvae.samplers.orthogonal_frames import orthogonal
from mcvae.samplers.sobol_sequence import sobol

SAMPLERS = {s.name: s for s in (iid, antithetic, latin_hypercube, sobol, orthogonal)}

__all__ = [
    "SAMPLERS",
    "Sampler",
    "antithetic",
    "group_size",
    "iid",
    "latin_hypercube",
    "orthogonal",
    "sobol",
]
