"""The `Model` protocol, and the VAE with its Linen encoders, decoders, priors and likelihoods."""

from mcvae.models.checks import check_model
from mcvae.models.columns import ColumnsLikelihood
from mcvae.models.convolutional import ConvDecoder, ConvEncoder
from mcvae.models.counts import NegativeBinomialLikelihood, PoissonLikelihood
from mcvae.models.dense import ACTIVATIONS, LATENTS, MLP, MLPDecoder, MLPEncoder
from mcvae.models.likelihoods import (
    BernoulliLikelihood,
    GaussianLikelihood,
    Likelihood,
    SquaredError,
)
from mcvae.models.posteriors import POSTERIORS
from mcvae.models.priors import MixturePrior, StandardPrior, VampPrior
from mcvae.models.protocol import Model, Params, log_joint
from mcvae.models.skip import SkipDecoder, SkipEncoder
from mcvae.models.vae import VAE

__all__ = [
    "ACTIVATIONS",
    "LATENTS",
    "MLP",
    "POSTERIORS",
    "VAE",
    "BernoulliLikelihood",
    "ColumnsLikelihood",
    "ConvDecoder",
    "ConvEncoder",
    "GaussianLikelihood",
    "Likelihood",
    "MLPDecoder",
    "MLPEncoder",
    "MixturePrior",
    "Model",
    "NegativeBinomialLikelihood",
    "Params",
    "PoissonLikelihood",
    "SkipDecoder",
    "SkipEncoder",
    "SquaredError",
    "StandardPrior",
    "VampPrior",
    "check_model",
    "log_joint",
]
