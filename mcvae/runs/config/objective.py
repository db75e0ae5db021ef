"""The settings of the objective, and the functions that build it."""

import dataclasses
import functools
from typing import Any, ClassVar, Self

import optax

from mcvae._core.errors import UsageError
from mcvae._core.settings import parse_keywords, resolve_function, resolve_name, setting
from mcvae.estimators import ESTIMATORS
from mcvae.estimators.core.binding import get_default_count
from mcvae.estimators.core.declaration import Estimator
from mcvae.models import Model
from mcvae.objectives import ELBO, ClosedForm, CustomObjective, ObjectiveFunction
from mcvae.objectives.input_masking import mask_inputs
from mcvae.runs.config.model import ModelConfig
from mcvae.samplers import SAMPLERS


@dataclasses.dataclass(frozen=True)
class ObjectiveConfig(ModelConfig):
    """The settings of the objective and its estimator."""

    # Draws per example where `num_samples` is not given and the estimator is not a bound.
    default_samples: ClassVar[int] = 1

    custom_objective: str | None = setting(
        None, "package.module:name of a function that computes your objective from the ELBO."
    )
    objective_options: tuple[str, ...] = setting((), "Its keyword arguments, as in weight=10.")
    beta: float = setting(1.0, "The KL term's weight in training.", least=0)
    free_bits: float = setting(0.0, "Nats of KL per latent that are not penalized.", least=0)
    kl_warmup: int = setting(
        0, "Steps over which the KL term's weight rises to --beta.", least=0, below=2**31
    )
    hide_cells: float = setting(
        0.0, "The mean fraction of cells masked in training, for imputation.", least=0, most=0.5
    )
    estimator: str = setting("pathwise", "A name, closed_form, or package.module:function.")
    estimator_options: tuple[str, ...] = setting(
        (), "Its keyword arguments, as in temperature=0.5. temperature=1:0.1 anneals one."
    )
    anneal_steps: int | None = setting(
        None, "Steps over which an option is annealed; by default all.", least=1, below=2**31
    )
    sampler: str = setting("iid", "A name, or package.module:name.")
    num_samples: int | None = setting(
        None, "Draws per example, or repeats of a bound.", least=1, below=2**31
    )
    num_particles: int | None = setting(
        None,
        "Particles: the draws whose weights an importance-weighted bound, such as iwae, averages "
        "inside its logarithm. More give a tighter bound.",
        least=1,
        below=2**31,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        sets_draws = self.num_samples or self.num_particles or self.sampler != "iid"
        if resolve_estimator(self) is None and (sets_draws or self.estimator_options):
            raise UsageError(
                "closed_form makes no draws, so it takes no `num_samples`, `sampler` or options"
            )
        if not parse_annealed_options(self) and self.anneal_steps:
            raise UsageError("`anneal_steps` needs an option to anneal, as in temperature=1:0.1")
        if self.objective_options and self.custom_objective is None:
            raise UsageError("`objective_options` needs a `custom_objective`")

    def resolved(self) -> dict[str, Any]:
        values, defaults = super().resolved(), {}
        if estimator := resolve_estimator(self):
            declaration = estimator.declaration
            if declaration.objective == "bound":
                defaults = {"num_samples": 1, "num_particles": get_default_count(declaration)}
            else:
                defaults = {
                    "num_samples": max(self.default_samples, get_default_count(declaration))
                }
        return values | {name: x for name, x in defaults.items() if values[name] is None}

    def with_estimator(self, name: str) -> Self:
        """Returns a copy that uses the estimator `name`, with that estimator's defaults."""
        if name == self.estimator:
            return self
        cleared: Any = dict.fromkeys(("num_samples", "num_particles", "anneal_steps"))
        return dataclasses.replace(
            self, estimator=name, estimator_options=(), sampler="iid", **cleared
        )


def build_objective(config: ObjectiveConfig, model: Model, steps: int) -> ObjectiveFunction:
    """Returns the objective that `config` describes, for training `model` for `steps` steps."""
    objective = _build_elbo(config, model, steps)
    if config.custom_objective is not None:
        parameters = "elbo", "variables", "key", "x", "step"
        function = resolve_function(config, "custom_objective", "objective_options", parameters)
        objective = CustomObjective(objective, function)
    if config.hide_cells:
        function = functools.partial(mask_inputs, fraction=config.hide_cells)
        objective = CustomObjective(objective, function)
    return objective


def resolve_estimator(config: ObjectiveConfig) -> Estimator[...] | None:
    """Returns the estimator that `config.estimator` names, or None for closed_form."""
    target = resolve_name("estimator", config.estimator, {**ESTIMATORS, "closed_form": ClosedForm})
    if not (target is ClosedForm or isinstance(target, Estimator)):
        raise UsageError(f"`estimator={config.estimator}` must be declared with @mcvae.estimator()")
    return target if isinstance(target, Estimator) else None


def parse_annealed_options(config: ObjectiveConfig) -> dict[str, tuple[float, float]]:
    """Returns (first, last) for each of `config.estimator_options` of the form name=first:last."""
    endpoints = {}
    for name, value in parse_keywords("estimator_options", config.estimator_options).items():
        if isinstance(value, str):
            try:
                first, last = map(float, value.split(":"))
            except ValueError:
                first = last = 0.0
            if not (first > 0 and last > 0):
                raise UsageError(
                    "`estimator_options` takes name=number, name=true, or name=first:last with "
                    f"both above 0; got {name}={value}"
                )
            endpoints[name] = first, last
    return endpoints


def _build_elbo(config: ObjectiveConfig, model: Model, steps: int) -> ObjectiveFunction:
    beta: Any = config.beta
    if warmup_steps := config.kl_warmup:
        # Step 0 has the weight beta / warmup_steps, and step warmup_steps - 1 has beta.
        schedule = optax.linear_schedule(0.0, config.beta, warmup_steps)
        beta = lambda step: schedule(step + 1)  # noqa: E731
    if (estimator := resolve_estimator(config)) is None:
        return ClosedForm(model, beta, config.free_bits)
    anneal_steps = config.anneal_steps or steps
    schedules = {
        name: optax.exponential_decay(first, anneal_steps, last / first, end_value=last)
        for name, (first, last) in parse_annealed_options(config).items()
    }
    options = parse_keywords("estimator_options", config.estimator_options)
    is_bound = estimator.declaration.objective == "bound"
    return ELBO(
        model,
        estimator,
        config.num_samples if is_bound else config.resolved()["num_samples"],
        config.num_particles,
        resolve_name("sampler", config.sampler, SAMPLERS),
        {name: value for name, value in options.items() if name not in schedules},
        schedules,
        beta,
        config.free_bits,
    )
