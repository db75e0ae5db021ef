"""Gradient estimators, one method or family per file. All are called as (key, f, q, num_samples).

An estimator shadows a module of the same name: `mcvae.estimators.nvil` is the estimator.
"""

from mcvae.estimators.arm_disarm import arm, disarm
from mcvae.estimators.array_forms import (
    iwae_estimator,
    nvil_estimator,
    sgvb_estimator,
    vimco_estimator,
)
from mcvae.estimators.baselines import NVILState, nvil_init
from mcvae.estimators.core.declaration import Estimator
from mcvae.estimators.core.draws import Draw, Draws
from mcvae.estimators.core.surrogates import gradient_term, score_term
from mcvae.estimators.double_cv import double_cv
from mcvae.estimators.exact import exact
from mcvae.estimators.flip_cv import flip_cv
from mcvae.estimators.importance_weighted import dreg, iwae, ovis, rws, vimco
from mcvae.estimators.local_expectation import local_expectation
from mcvae.estimators.measure_valued import measure_valued
from mcvae.estimators.nvil import nvil
from mcvae.estimators.pathwise import pathwise, stl
from mcvae.estimators.rebar_relax import rebar, relax
from mcvae.estimators.reinforce import reinforce, rloo
from mcvae.estimators.relaxations import gumbel_rao, gumbel_softmax, reinmax, straight_through
from mcvae.estimators.rodeo import rodeo
from mcvae.estimators.taylor_expansions import delta_method, muprop, taylor
from mcvae.estimators.unordered_set import unordered_set

ESTIMATORS: dict[str, Estimator] = {
    name: value for name, value in sorted(globals().items()) if isinstance(value, Estimator)
}

__all__ = [
    "ESTIMATORS",
    "Draw",
    "Draws",
    "NVILState",
    "arm",
    "delta_method",
    "disarm",
    "double_cv",
    "dreg",
    "exact",
    "flip_cv",
    "gradient_term",
    "gumbel_rao",
    "gumbel_softmax",
    "iwae",
    "iwae_estimator",
    "local_expectation",
    "measure_valued",
    "muprop",
    "nvil",
    "nvil_estimator",
    "nvil_init",
    "ovis",
    "pathwise",
    "rebar",
    "reinforce",
    "reinmax",
    "relax",
    "rloo",
    "rodeo",
    "rws",
    "score_term",
    "sgvb_estimator",
    "stl",
    "straight_through",
    "taylor",
    "unordered_set",
    "vimco",
    "vimco_estimator",
]
