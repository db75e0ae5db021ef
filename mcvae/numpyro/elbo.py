"""The ELBO loss for NumPyro's SVI."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.infer
from jax import Array

from mcvae._core.derivative_guards import forbid_derivative_in, make_second_derivative_guard
from mcvae._core.errors import UsageError
from mcvae._core.numerics import as_threefry_key, keep_gradient_only
from mcvae.distributions import CONTINUOUS
from mcvae.estimators import pathwise, rloo
from mcvae.estimators.core.binding import Binding
from mcvae.estimators.core.declaration import EstimatorLike
from mcvae.estimators.core.function_checks import THRESHOLD_MESSAGE
from mcvae.jaxpr_analysis import ContinuityReport, unchecked
from mcvae.numpyro.analysis import analyze_program_continuity, select_bit_dtype, select_plate
from mcvae.numpyro.program import Program, SiteDraws, name_draws
from mcvae.numpyro.svi_frame import get_svi_init_locals, verify_svi_init

_STATE = "mcvae$state"
_CONTROLS = "mcvae$controls"

# `Program.compute_terms` stops the gradient of the parameters in the log q of a scored site.
_restrict_to_first_order = make_second_derivative_guard(
    "mcvae.numpyro.ELBO gives first derivatives only where the guide has a discrete site; for "
    "second derivatives, pass log_joint(z) - q.log_prob(z) to an estimator such as rloo or exact"
)


class ELBO(numpyro.infer.ELBO):
    """A loss for `numpyro.infer.SVI` whose gradient is an mcvae estimator's.

    If the entries of a plate are independent, they are the estimator's examples. Latents outside
    that plate then get a pathwise gradient. If one of them is not reparameterizable, or the program
    is discontinuous in it, they get the gradient of `rloo` with two draws.

    Args:
        estimator: Any declared estimator. With an estimator of a bound, the loss is the negative
            bound, which is computed for each entry of such a plate.
        num_samples: The number of draws, or of repeats of a bound. Defaults to the minimum that
            `estimator` accepts.
        **options: Other arguments of `estimator`, such as `num_particles` or `temperature`.
    """

    can_infer_discrete = True

    def __init__(
        self, estimator: EstimatorLike = pathwise, num_samples: int | None = None, **options: Any
    ) -> None:
        super().__init__()
        counts = {} if num_samples is None else {"num_samples": num_samples}
        self._binding = binding = Binding(estimator, counts | options)
        declaration = binding.declaration
        allowed = {declaration.count_name, "num_samples", *binding.get_option_names()}
        if unknown := sorted(set(options) - (allowed - {"has_aux", "has_key"})):
            hint = "; use num_samples" * (unknown[0] == "num_particles")
            raise UsageError(f"this estimator's loss has no option {unknown[0]!r}{hint}")
        self._is_stateful = bool(declaration.init_state or declaration.init_control)
        if self._is_stateful:
            verify_svi_init()

    @property
    def multi_sample_guide(self) -> bool:
        """False. When `SVI.init` reads it, adds the estimator's state to the guide's trace."""
        if self._is_stateful and (svi_locals := get_svi_init_locals()):
            try:
                self._add_state_sites(svi_locals)
            except AttributeError as error:  # SVI's getattr with a default would suppress it.
                raise RuntimeError(f"cannot initialize the estimator's state: {error}") from error
        return False

    def _add_state_sites(self, svi_locals: dict[str, Any]) -> None:
        svi, trace = svi_locals["self"], svi_locals["guide_trace"]
        kwargs = svi_locals["kwargs"] | svi.static_kwargs
        params, key = svi_locals["init_guide_params"], svi_locals["model_seed"]
        program = _create_program((svi.model, svi.guide), svi_locals["args"], kwargs, params, key)
        controls, state = _Step(self._binding, program).init_state(svi_locals["guide_seed"])
        for name, kind, value in ((_CONTROLS, "param", controls), (_STATE, "mutable", state)):
            if jax.tree.leaves(value):
                trace[name] = {"type": kind, "name": name, "value": value, "kwargs": {}, "fn": None}

    def loss_with_mutable_state(
        self, rng_key: Array, param_map: dict, model: Any, guide: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Returns {"loss": the negative estimate, "mutable_state": the next state}, for SVI."""
        key = as_threefry_key(rng_key)
        step = _Step(self._binding, _create_program((model, guide), args, kwargs, param_map, key))
        value, state = step(key, param_map.get(_CONTROLS), param_map.get(_STATE))
        mutable = step.program.compute_mutable_state(jax.random.fold_in(key, 8))
        if _STATE in param_map:  # Averaging over draws of the outer sites may change its dtypes.
            mutable[_STATE] = jax.tree.map(
                lambda new, old: new.astype(jnp.result_type(old)), state, param_map[_STATE]
            )
        return {"loss": -value, "mutable_state": mutable or None}


def _create_program(functions: Any, args: Any, kwargs: Any, params: Any, key: Array) -> Program:
    model, guide = (functools.partial(function, *args, **kwargs) for function in functions)
    return Program(model, guide, params, jax.random.fold_in(key, 7))


class _Step:
    """One estimate. The estimator draws the inner sites, given draws of the outer ones."""

    def __init__(self, binding: Binding, program: Program) -> None:
        program = select_bit_dtype(program)
        program.validate_guide()
        scored_sites = [name for name, site in program.latents.items() if site.is_scored]
        declaration, options = binding.declaration, binding.arguments
        self._subtracts_log_q = declaration.objective != "expectation"
        self._report = ContinuityReport()
        if binding.estimator is not pathwise and len(scored_sites) < len(program.latents):
            self._report = analyze_program_continuity(program)
        # An estimator for any f needs a proof of continuity. The others need only no known jump.
        takes_any_f = not set(declaration.latents) <= set(CONTINUOUS)
        parts = self._report.unproved_parts if takes_any_f else self._report.discontinuous_parts
        self._unproved_sites = {
            name
            for index, (name, site) in enumerate(program.latents.items())
            if not site.is_scored and (index in parts or not options.get("reparameterize", True))
        }
        if "mixed" in declaration.structures and not (scored_sites or self._subtracts_log_q):
            if not self._unproved_sites:  # No site needs a score.
                binding = Binding(pathwise, {"num_samples": options["num_samples"]})
            elif "scored" not in declaration.latents:  # It needs a discrete site.
                binding = Binding(rloo, {"num_samples": max(2, options["num_samples"])})
        if binding.estimator is not pathwise:
            program = select_plate(program, scored_sites or list(program.latents))
        self._binding, self.program = binding, program
        self._inner = program.local_sites or list(program.latents)
        self._outer = [name for name in program.latents if name not in self._inner]
        self._weight = self._get_weight()

    def _get_weight(self) -> Any:
        """Returns the divisor of f, which is needed because the estimator subtracts log q once."""
        objective, program = self._binding.declaration.objective, self.program
        if objective == "bound":  # As in RenyiELBO, any other scale tempers the weights.
            scales = program.get_subsample_scales()
            if unsupported := scales.keys() - {program.plate}:
                raise UsageError(
                    f"a bound cannot be estimated from a subsample of plate {min(unsupported)!r}, "
                    "unless its entries are independent and each has its own latents; "
                    "use an estimator of the ELBO, such as pathwise or rloo"
                )
            return scales.get(program.plate or "", 1.0)
        scale = program.guide_trace[self._inner[0]]["scale"] if self._inner else None
        if objective == "expectation" or scale is None or jnp.ndim(scale):
            return 1.0
        if isinstance(scale, int | float):
            return scale
        return jax.lax.stop_gradient(jnp.where(scale == 0, 1, scale))

    def init_state(self, key: Array) -> tuple[Any, Any]:
        """Returns the estimator's initial (controls, state)."""
        if not self._inner:
            return None, None
        return self._binding.init(key, self.program.get_distribution(self._inner, {}))

    def __call__(self, key: Array, controls: Any, state: Any) -> tuple[Array, Any]:
        """Returns the estimate, and the estimator's next state."""
        program, report = self.program, self._report
        if not self._inner:
            return sum(program.compute_terms({}).shared, jnp.zeros(())), None
        if self._outer:
            value, state = self._estimate_outer(key, controls, state)
        else:
            value, state = self._estimate_inner(key, {}, controls, state)
        if report.threshold_consts:
            location = report.jump_locations[None]
            message = THRESHOLD_MESSAGE.format(subject="the program", location=location)
            value = forbid_derivative_in(report.threshold_consts, value, message)
        has_scored_site = any(site.is_scored for site in program.latents.values())
        return _restrict_to_first_order(value) if has_scored_site else value, state

    def _estimate_outer(self, key: Array, controls: Any, state: Any) -> tuple[Array, Any]:
        program = self.program
        is_unproved = not self._unproved_sites.isdisjoint(self._outer)
        is_scored = is_unproved or any(program.latents[name].is_scored for name in self._outer)

        @unchecked  # Already analyzed. The inner estimator's sampling would count as a jump.
        def f(key: Array, z: Any) -> tuple[Array, Any]:
            return self._estimate_inner(key, name_draws(self._outer, z), controls, state)

        q, estimator = program.get_distribution(self._outer, {}), rloo if is_scored else pathwise
        estimate = estimator(
            key, f, q, 1 + is_scored, has_key=True, has_aux=True, reparameterize=not is_unproved
        )
        return estimate.value, estimate.aux

    def _estimate_inner(
        self, key: Array, outer_z: SiteDraws, controls: Any, state: Any
    ) -> tuple[Array, Any]:
        program, excluded_sites = self.program, self._inner * self._subtracts_log_q

        def f(z: Any) -> Array:
            draws = {**outer_z, **name_draws(self._inner, z)}
            terms = program.compute_terms(draws, excluded_sites, self._weight)
            total = sum(terms.local if program.plate else terms.shared, jnp.zeros(q.batch_shape))
            return total / self._weight

        q = program.get_distribution(self._inner, outer_z)
        if controls is None and self._binding.declaration.init_control:  # As in `SVI.evaluate`.
            controls = self.init_state(key)[0]
        estimate = self._binding(key, f, q, state=state, control_params=controls)
        value = self._weight * estimate.value.sum() - keep_gradient_only(estimate.control_loss)
        if program.plate:
            value += sum(program.compute_terms(outer_z).shared, jnp.zeros(()))
        return value, estimate.state
