"""Every built-in estimator passes every check of the contract."""

import functools

import jax
import pytest

import mcvae
from mcvae import testing

RESAMPLING_CHECKS = [
    "exact_answer[normal]",
    "transformations",
    "bad_examples",
    "no_gradient[normal]",
]
# Each variant has an estimator with non-default options, and the checks that they affect.
VARIANTS = {
    "ovis_sampled": (functools.partial(mcvae.ovis, num_auxiliary=2), ["exact_answer[bernoulli]"]),
    "delta_first_order": (
        functools.partial(mcvae.delta_method, order=1),
        ["exact_answer[bernoulli]"],
    ),
    "iwae_resampled": (functools.partial(mcvae.iwae, num_resampled=1), RESAMPLING_CHECKS),
    "dreg_resampled": (functools.partial(mcvae.dreg, num_resampled=1), RESAMPLING_CHECKS),
}
HIGH_VARIANCE = ("rebar", "relax", "rodeo", "unordered_set")  # These need many draws.


def list_cases():
    """Yields every check. The quick ones: each first exact answer, and pathwise on one latent."""
    for name, estimator in mcvae.ESTIMATORS.items():
        for index, check in enumerate(testing.checks_for(estimator)):
            is_quick = index == 0 or (name == "pathwise" and not check.endswith("chain]"))
            marks = [] if is_quick else [pytest.mark.slow]
            if name in HIGH_VARIANCE and check == "exact_answer[categorical]":
                marks.append(pytest.mark.optimized)
            yield pytest.param(name, check, marks=marks)
    for name, (_, checks) in VARIANTS.items():
        yield from (pytest.param(name, check, marks=pytest.mark.slow) for check in checks)


@functools.lru_cache(maxsize=1)  # An estimator's checks share compiled code, which takes memory.
def get_checks(name):
    return testing.checks_for(VARIANTS[name][0] if name in VARIANTS else mcvae.ESTIMATORS[name])


@pytest.mark.parametrize(("name", "check"), list(list_cases()))
def test_contract(name, check):
    with jax.numpy_rank_promotion("raise"):
        get_checks(name)[check]()
