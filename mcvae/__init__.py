"""Verified Monte Carlo gradient estimators, and VAEs to use them on.

`Autoencoder`, `data`, `diagnostics`, `models`, `numpyro`, `objectives`, `runs`, `testing` and
`training` load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mcvae import closed_form, estimators, samplers
from mcvae._core import file_audit
from mcvae._core.errors import RunWarning, UsageError
from mcvae._core.estimate import Estimate, average
from mcvae._core.formatting import figure, flat_record
from mcvae._core.version import __version__ as __version__
from mcvae.distributions import (
    Bernoulli,
    Categorical,
    Chain,
    CustomDistribution,
    Flow,
    Joint,
    Normal,
    Scan,
    kl_divergence,
    wrap,
)
from mcvae.estimators import *  # noqa: F403
from mcvae.estimators.core.declaration import estimator
from mcvae.integration import hit_or_miss, integrate
from mcvae.integration.annealing import ais
from mcvae.jaxpr_analysis import unchecked

if TYPE_CHECKING:
    from mcvae.autoencoder import Autoencoder as Autoencoder

file_audit.install_hook()

__all__ = [
    "Bernoulli",
    "Categorical",
    "Chain",
    "CustomDistribution",
    "Estimate",
    "Flow",
    "Joint",
    "Normal",
    "RunWarning",
    "Scan",
    "UsageError",
    "ais",
    "average",
    "closed_form",
    "estimator",
    "figure",
    "flat_record",
    "hit_or_miss",
    "integrate",
    "kl_divergence",
    "samplers",
    "unchecked",
    "wrap",
]
__all__ += estimators.__all__

_LAZY = ("data", "diagnostics", "models", "numpyro", "objectives", "runs", "testing", "training")


def __getattr__(name: str) -> Any:
    if name == "Autoencoder":
        return importlib.import_module("mcvae.autoencoder").Autoencoder
    if name in _LAZY:
        return importlib.import_module(f"mcvae.{name}")
    raise AttributeError(f"module 'mcvae' has no attribute {name!r}")
