"""The ELBO, or an importance-weighted bound, of any model under any declared estimator."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from mcvae._core.derivative_guards import make_second_derivative_guard
from mcvae._core.errors import UsageError
from mcvae._core.estimate import Estimate
from mcvae._core.numerics import as_threefry_key
from mcvae.data import Batch
from mcvae.distributions import CONTINUOUS, Chain, Distribution, has_kl
from mcvae.estimators import pathwise
from mcvae.estimators.core.binding import Binding, declaration_of
from mcvae.estimators.core.declaration import Estimator
from mcvae.models import Model, Params
from mcvae.models.optional_methods import OptionalMethods, get_optional_method, get_prior
from mcvae.models.protocol import Latents, likelihood_uses_key
from mcvae.objectives import baselines
from mcvae.objectives.kl_term import check_kl_settings, compute_exact_kl, evaluate_schedule
from mcvae.objectives.protocol import Metrics, Variables
from mcvae.samplers import Sampler, iid

# A term of f, as a function of (dropout key, z). The last term also returns its metrics.
_Term = Callable[[Array, Latents], Any]
_RESERVED = ("has_aux", "has_key", "sampler", "num_samples", "state", "control_params", "baseline")


@dataclasses.dataclass(frozen=True, eq=False)
class ELBO:
    """E_q[log p(x | z)] - beta KL(q || p), or the bound on the same log weights.

    Attributes:
        model: Any `Model`.
        estimator: Any declared estimator. An estimator of a bound selects that bound.
        num_samples: The number of draws, or of repeats of a bound. None is the estimator's minimum.
        num_particles: The number of particles of a bound. None is 5.
        sampler: Generates the uniform points behind the draws.
        options: Further keyword arguments of the estimator.
        schedules: Keyword arguments that change with the step, each as an Optax schedule.
        beta: The KL's weight: a number, or an Optax schedule.
        free_bits: The unpenalized KL of each latent variable, in nats, as a mean over the batch.
    """

    model: Model
    estimator: Estimator[...] = pathwise
    num_samples: int | None = None
    num_particles: int | None = None
    sampler: Sampler = iid
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    schedules: Mapping[str, optax.Schedule] = dataclasses.field(default_factory=dict)
    beta: float | optax.Schedule = 1.0
    free_bits: float = 0.0

    def __post_init__(self) -> None:
        declaration, name = declaration_of(self.estimator), self.estimator.__name__
        check_kl_settings(self.beta, self.free_bits)
        if self.num_particles is not None and declaration.objective != "bound":
            raise UsageError(
                f"`num_particles` is for bounds such as iwae, not {name}; use `num_samples`"
            )
        if self.free_bits and declaration.objective != "expectation":
            raise UsageError(
                f"`free_bits` needs a separate KL term, which {name} lacks; use an estimator "
                "such as pathwise or rloo"
            )
        accepted = self.binding.get_option_names()
        if unknown := [x for x in (*self.options, *self.schedules) if x not in accepted]:
            choices = ", ".join(x for x in accepted if x not in _RESERVED) or "none"
            raise UsageError(f"{name} has no option {unknown[0]!r}; it takes {choices}")

    def __repr__(self) -> str:
        settings = {**self.binding.arguments, "beta": self.beta, "free_bits": self.free_bits}
        numbers = "".join(f", {n}={x}" for n, x in settings.items() if isinstance(x, int | float))
        names = f"{type(self.model).__name__}, {self.estimator.__name__}"
        return f"{type(self).__name__}({names}{numbers})"

    @functools.cached_property
    def binding(self) -> Binding:
        """The estimator with its counts and options."""
        counts = {"num_samples": self.num_samples, "num_particles": self.num_particles}
        arguments: dict[str, Any] = {name: n for name, n in counts.items() if n is not None}
        if self.sampler is not iid:
            arguments["sampler"] = self.sampler
        return Binding(self.estimator, {**arguments, **self.options})

    def init(
        self, key: Array, params: Params | None = None, batch: Batch | None = None
    ) -> Variables:
        """Initializes the variables.

        Args:
            key: The PRNG key.
            params: If given, only the controls and the state are initialized.
            batch: Stored examples, for their shapes. A model with `example_batch` needs none.

        Returns:
            The `Variables`.
        """
        model, declaration = self.model, self.binding.declaration
        model_key, control_key, baseline_key = jax.random.split(key, 3)
        params = model.init(model_key) if params is None else params
        if batch is None:
            if not (example_batch := get_optional_method(model, OptionalMethods.example_batch)):
                raise UsageError(f"pass a `batch`: {type(model).__name__} has no example_batch")
            batch = example_batch()
        x = model.observe(key, batch)
        q = model.posterior(params, x)
        self.estimator.validate_call(
            q, self.binding.arguments[declaration.count_name], self.sampler
        )
        control, state = self.binding.init(control_key, q)
        controls = {} if control is None else {"control": control}
        lower_layers = q.sample(key)[:-1] if self._is_layered(params, x, q) else ()
        if "baseline" in declaration.inputs:
            controls |= baselines.init_params(baseline_key, model, x, lower_layers)
        if lower_layers:
            state = jax.tree.map(lambda x: jnp.stack([x] * (len(lower_layers) + 1)), state)
        return Variables(params, controls, state)

    def __call__(
        self, variables: Variables, key: Array, x: Batch, step: ArrayLike | None = None
    ) -> Estimate:
        """Estimates the objective.

        Args:
            variables: The parameters, controls and state.
            key: The PRNG key of the draws.
            x: Observed examples.
            step: The number of train steps taken, for schedules. None takes their last values.

        Returns:
            One value per example. `aux` holds the metrics "reconstruction", which is the mean log
            likelihood, and "kl", if the estimator takes `has_aux`.
        """
        key, dropout_key = jax.random.split(as_threefry_key(key))
        model, params = self.model, variables.params
        terms = _Terms(model, params, x, dropout_key, evaluate_schedule(self.beta, step))
        q, estimate = terms.q, functools.partial(self._run_estimator, variables, key, terms, step)

        if self.binding.declaration.objective != "expectation":
            return terms.add_kl_metric(estimate(terms.log_joint))
        if self._is_layered(params, x, q):
            assert isinstance(q, Chain)
            layered = estimate(*[terms.compute_layer_term] * len(q.links), terms.compute_top_term)
            return _restrict_to_first_order(terms.add_kl_metric(layered))

        kinds, prior = {part.kind for part in q.get_layout()}, get_prior(model, params, x)
        is_continuous = kinds <= set(CONTINUOUS)
        if self.free_bits or (is_continuous and prior is not None and has_kl(q, prior)):
            kl, penalty = compute_exact_kl(q, prior, self.free_bits)
        elif is_continuous and "reparameterized" in kinds:
            # A flow returns log q with its draw, whereas log_prob would have to invert it.
            z, log_q = q.sample_and_log_prob(jax.random.fold_in(dropout_key, 1))
            kl = penalty = log_q - model.log_prior(params, x, z)
        else:
            return _restrict_to_first_order(estimate(terms.elbo))
        out = estimate(terms.log_likelihood)
        metrics = stop_gradient({"reconstruction": out.value, "kl": kl})
        return dataclasses.replace(out, value=out.value - terms.beta * penalty, aux=metrics)

    def _is_layered(self, params: Params, x: Batch, q: Distribution) -> bool:
        """Returns whether f is split by layer, so that each score multiplies only its own terms."""
        return (
            isinstance(q, Chain)
            and "layers" in self.binding.declaration.inputs
            and get_optional_method(self.model, OptionalMethods.log_prior_term) is not None
            and get_prior(self.model, params, x) is None
        )

    def _run_estimator(
        self, variables: Variables, key: Array, terms: "_Terms", step: ArrayLike | None, *fs: _Term
    ) -> Estimate:
        """Calls the estimator on the terms `fs`, passing only the inputs that it declares."""
        model, (params, controls, state), x = self.model, variables, terms.x
        required = [name for name in self.binding.declaration.inputs if name not in self.options]
        inputs: dict[str, Any] = {n: evaluate_schedule(s, step) for n, s in self.schedules.items()}
        inputs |= {"state": state, "control_params": controls.get("control")}
        curvature = get_optional_method(model, OptionalMethods.curvature)
        if "curvature" in required and curvature:
            inputs["curvature"] = curvature(params, x)
        if "baseline" in required:
            first = baselines.compute_first_layer(controls, model, x)
            upper = [functools.partial(baselines.compute_upper_layer, controls)] * (len(fs) - 1)
            inputs["baseline"] = [first, *upper] if upper else first

        functions: list[Callable[..., Any]] = list(fs)
        if "has_aux" in self.binding.get_option_names():
            inputs["has_aux"] = True
        else:
            functions[-1] = lambda key, z: fs[-1](key, z)[0]
        if likelihood_uses_key(model, params, x, terms.q):
            inputs["has_key"] = True
        else:
            functions = [functools.partial(f, terms.dropout_key) for f in functions]
        return self.binding(key, functions if len(fs) > 1 else functions[0], terms.q, **inputs)


def _restrict_to_first_order(estimate: Estimate) -> Estimate:
    """Guards `estimate`, whose stop-gradient in log q would give wrong second derivatives."""
    guard = make_second_derivative_guard(
        "an ELBO with a sampled KL gives first derivatives only; for second ones, give "
        "log_joint(z) - q.log_prob(z) to an estimator such as rloo"
    )
    return dataclasses.replace(estimate, value=guard(estimate.value))


class _Terms:
    """The functions of z that can be passed to an estimator, for one batch."""

    def __init__(
        self, model: Model, params: Params, x: Batch, dropout_key: Array, beta: ArrayLike
    ) -> None:
        self.x, self.dropout_key, self.beta = x, dropout_key, beta
        self._model, self._params = model, params
        self.q = model.posterior(params, x, dropout_key)
        # The score of log q inside f has mean zero, so stopping its gradient only removes noise.
        self._detached_q: Any = stop_gradient(self.q)
        if self.q.has_links:  # Its links close over parameters.
            self._detached_q = model.posterior(stop_gradient(params), x, dropout_key)

    def log_likelihood(self, key: Array, z: Latents) -> tuple[Array, Metrics]:
        log_p = self._model.log_likelihood(self._params, self.x, z, key)
        return log_p, {"reconstruction": log_p}

    def elbo(self, key: Array, z: Latents) -> tuple[Array, Metrics]:
        log_p, metrics = self.log_likelihood(key, z)
        kl = self._detached_q.log_prob(z) - self._model.log_prior(self._params, self.x, z)
        return log_p - self.beta * kl, {**metrics, "kl": kl}

    def log_joint(self, key: Array, z: Latents) -> tuple[Array, Metrics]:
        log_p, metrics = self.log_likelihood(key, z)
        log_prior = self._model.log_prior(self._params, self.x, z)
        if isinstance(self.beta, int | float) and self.beta == 1:
            return log_p + log_prior, metrics
        # The estimator subtracts log q in full, so 1 - beta of it is added back.
        return log_p + self.beta * log_prior + (1 - self.beta) * self.q.log_prob(z), metrics

    def compute_layer_term(self, key: Array, layers: tuple[Latents, ...]) -> Array:
        """Returns the term of the ELBO that is added by the last of `layers`."""
        if len(layers) == 1:
            log_p = self.log_likelihood(key, layers)[0]
            return log_p - self.beta * self._detached_q.first.log_prob(layers[0])
        log_q = self._detached_q.links[len(layers) - 2](layers[-2]).log_prob(layers[-1])
        log_prior = self._model.log_prior_term(self._params, self.x, layers)  # type: ignore[attr-defined]
        return self.beta * (log_prior - log_q)

    def compute_top_term(self, key: Array, z: tuple[Latents, ...]) -> tuple[Array, Metrics]:
        return self.compute_layer_term(key, z), self.log_likelihood(key, z)[1]

    def add_kl_metric(self, out: Estimate) -> Estimate:
        """Adds the metric "kl" to `out`: (reconstruction - mean log weight) / beta."""
        if not out.aux:
            return out
        elbo = out.value if out.log_weights is None else out.log_weights.mean((0, 1))
        kl = (out.aux["reconstruction"] - stop_gradient(elbo)) / self.beta
        return dataclasses.replace(out, aux={**out.aux, "kl": kl})
