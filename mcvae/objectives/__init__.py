"""Training objectives: the ELBO and its bounds under any estimator, and user-defined ones."""

from mcvae.objectives.closed_form import ClosedForm
from mcvae.objectives.custom import CustomObjective, ObjectiveRule
from mcvae.objectives.elbo import ELBO
from mcvae.objectives.protocol import ObjectiveFunction, Variables

__all__ = [
    "ELBO",
    "ClosedForm",
    "CustomObjective",
    "ObjectiveFunction",
    "ObjectiveRule",
    "Variables",
]
