"""The exact ELBO, computed without sampling."""

import dataclasses

import jax
import optax
from jax import Array
from jax.typing import ArrayLike

from mcvae._core.errors import UsageError
from mcvae._core.estimate import Estimate
from mcvae._core.numerics import as_threefry_key
from mcvae.data import Batch
from mcvae.models import Model, Params
from mcvae.models.optional_methods import OptionalMethods, get_optional_method, get_prior
from mcvae.objectives.kl_term import check_kl_settings, compute_exact_kl, evaluate_schedule
from mcvae.objectives.protocol import Variables


@dataclasses.dataclass(frozen=True, eq=False)
class ClosedForm:
    """The exact ELBO of a model with `expected_log_likelihood` and `prior_distribution`.

    Attributes:
        model, beta, free_bits: As for `ELBO`.
    """

    model: Model
    beta: float | optax.Schedule = 1.0
    free_bits: float = 0.0

    def __post_init__(self) -> None:
        check_kl_settings(self.beta, self.free_bits)

    def init(
        self, key: Array, params: Params | None = None, batch: Batch | None = None
    ) -> Variables:
        """Returns variables with `params`, or initial ones if None, and no controls or state."""
        model_key = jax.random.split(key, 3)[0]  # The same initialization as in ELBO.
        return Variables(self.model.init(model_key) if params is None else params, {}, None)

    def __call__(
        self, variables: Variables, key: Array, x: Batch, step: ArrayLike | None = None
    ) -> Estimate:
        """Returns the exact ELBO. The arguments and the result are as for `ELBO`."""
        model, params = self.model, variables.params
        integrate = get_optional_method(model, OptionalMethods.expected_log_likelihood)
        if integrate is None:
            raise UsageError(
                f"closed_form needs a method expected_log_likelihood in {type(model).__name__}"
            )
        q = model.posterior(params, x, jax.random.split(as_threefry_key(key))[1])
        kl, penalty = compute_exact_kl(q, get_prior(model, params, x), self.free_bits)
        reconstruction = integrate(params, x, q)
        metrics = jax.lax.stop_gradient({"reconstruction": reconstruction, "kl": kl})
        value = reconstruction - evaluate_schedule(self.beta, step) * penalty
        return Estimate(value, aux=metrics, num_evals=0)
