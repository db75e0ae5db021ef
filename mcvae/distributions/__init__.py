"""Distributions over latent variables."""

from mcvae.distributions.base import CONTINUOUS, DISCRETE, Distribution, Family, Leaf, Part, Path
from mcvae.distributions.bernoulli import Bernoulli
from mcvae.distributions.categorical import Categorical
from mcvae.distributions.custom import CustomDistribution
from mcvae.distributions.discrete import Discrete
from mcvae.distributions.flow import Flow, FlowLayer
from mcvae.distributions.interop.wrapped import wrap
from mcvae.distributions.kl import has_kl, kl_divergence, kl_per_variable
from mcvae.distributions.mixture import NormalMixture
from mcvae.distributions.normal import Normal
from mcvae.distributions.scan import Scan
from mcvae.distributions.structures import Chain, Joint

__all__ = [
    "CONTINUOUS",
    "DISCRETE",
    "Bernoulli",
    "Categorical",
    "Chain",
    "CustomDistribution",
    "Discrete",
    "Distribution",
    "Family",
    "Flow",
    "FlowLayer",
    "Joint",
    "Leaf",
    "Normal",
    "NormalMixture",
    "Part",
    "Path",
    "Scan",
    "has_kl",
    "kl_divergence",
    "kl_per_variable",
    "wrap",
]
