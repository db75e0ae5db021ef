"""mcvae's estimators as a loss for NumPyro's SVI. This package requires NumPyro."""

from mcvae.numpyro.elbo import ELBO

__all__ = ["ELBO"]
