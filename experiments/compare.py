"""Compares the bias, variance and cost of estimators at the same parameters."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import optax

import mcvae
from mcvae import ESTIMATORS, diagnostics, testing
from mcvae._core.errors import UsageError
from mcvae._core.settings import resolve_name
from mcvae.diagnostics import Candidate
from mcvae.models import LATENTS
from mcvae.runs import Report, Settings, Study, setting
from mcvae.runs.config.data import is_path
from mcvae.runs.provenance.inputs import Inputs

from .report import comparisons
from .support.trained_model import TrainedModelConfig, compute_input_digests, load_model

_TOY_REPEATS, _MODEL_REPEATS = 20_000, 200
_TOY_NOTE = (
    "The toy problem is a smooth f of a few latents, with an exact gradient. Its parameters are in "
    "three groups: q enters only the distribution, f only the function, and shared both."
)
_MODEL_NOTE = "A group is one part of the model's parameters, such as its encoder."


@dataclasses.dataclass(frozen=True)
class Config(Settings):
    checkpoint: str | None = setting(
        None, "A run directory. Without it, a toy problem with an exact gradient.", is_path=bool
    )
    data_dir: str | None = setting(
        None, "The data directory; by default the run's.", affects_result=False
    )
    dataset: str | None = setting(None, "A copy of the run's data.", is_path=is_path)
    latent: str | None = setting(None, "The toy's latents; bernoulli by default.", choices=LATENTS)
    estimators: tuple[str, ...] = setting(
        (), "Names, or package.module:function. By default, all that support the latents."
    )
    num_samples: int = setting(2, "Draws per example.", least=1, most=10**5)
    num_particles: int = setting(2, "Particles of a bound.", least=2, most=10**5)
    batch_size: int = setting(32, "Examples in the fixed batch, with a checkpoint.", least=1)
    num_repeats: int | None = setting(
        None, "Gradients per estimator; 20,000 on the toy, 200 on a run.", least=8, most=10**7
    )

    def to_model_config(self) -> TrainedModelConfig:
        return TrainedModelConfig.from_dict(vars(self))

    def get_toy_problem(self) -> testing.Problem:
        latent = self.latent or "bernoulli"
        return testing.PROBLEMS["normal" if latent == "gaussian" else latent]

    def get_draw_count(self, estimator: Any) -> int:
        declaration = estimator.declaration
        return max(getattr(self, declaration.count_name), declaration.min_samples)


class _Target(NamedTuple):
    """The problem on which the estimators are compared."""

    description: str
    params: Any
    build_candidate: Callable[[str, Any], Candidate]  # Takes an estimator's name and function.
    build_reference: Callable[[str], tuple[str, Candidate]]  # Takes an objective's name.


def resolve_estimators(config: Config) -> dict[str, Any]:
    """Returns the estimators of `config` by name, each validated against the problem."""
    if config.checkpoint is None:
        if config.dataset:
            raise UsageError("--dataset needs a --checkpoint; the toy problem has no data")
        problem = config.get_toy_problem()
        q = problem(problem.params)[1]
        if config.num_particles > (limit := 2 if config.latent == "gaussian" else 6):
            raise UsageError(f"--num_particles must be at most {limit} for the toy's exact bound")
    else:
        q = load_model(config.to_model_config(), Path()).compute_example_posterior()
    if not config.estimators:
        supported = {
            n: e for n, e in ESTIMATORS.items() if not e.declaration.find_unsupported_feature(q)
        }
        return {name: e for name, e in supported.items() if e is not mcvae.exact}
    estimators = {name: resolve_name("estimators", name, ESTIMATORS) for name in config.estimators}
    for estimator in estimators.values():
        diagnostics.declaration_of(estimator)
        estimator.validate_call(q, config.get_draw_count(estimator))
    return estimators


def run_study(config: Config, directory: Path) -> Report:
    estimators, key = resolve_estimators(config), jax.random.key(config.seed)
    target = _build_model_target(config) if config.checkpoint else _build_toy_target(config)
    repeats = config.num_repeats or (_MODEL_REPEATS if config.checkpoint else _TOY_REPEATS)
    groups: dict[str, dict[str, Any]] = {}
    for name, estimator in estimators.items():
        objective = estimator.declaration.objective
        if config.checkpoint and objective != "bound":
            objective = "elbo"  # On a model an expectation is the ELBO; on the toy it is E[f].
        groups.setdefault(objective, {})[name] = estimator

    titles = {"expectation": "E[f]", "elbo": "the ELBO"}
    titles["bound"] = f"the {config.num_particles}-particle bound"
    metrics: dict[str, Any] = {}
    sections, tables, recommendations = [], [], []
    for objective, group in sorted(groups.items(), key=lambda item: -len(item[1])):
        reference_name, reference = target.build_reference(objective)
        candidates = {name: target.build_candidate(name, e) for name, e in group.items()}
        rows = diagnostics.compare_candidates(key, candidates, reference, target.params, repeats)
        heading = f"Gradients of {titles[objective]}"
        text = f"{repeats:,} gradients per estimator. Bias is measured from {reference_name}. "
        text += (_MODEL_NOTE if config.checkpoint else _TOY_NOTE) * (not metrics)
        sections.append(comparisons.build_section(objective, heading, text, rows))
        metrics |= comparisons.to_summary(rows)
        tables.append(f"{heading}\n{rows}")
        if unbiased := [n for n in rows if not (rows[n].biased or group[n].declaration.biased)]:
            best = min(unbiased, key=lambda name: rows[name].variance_time)
            recommendations.append(f"{best} for {titles[objective]}")
    answer = (
        f"On {target.description}, the unbiased estimator with the lowest variance x time is "
        f"{', and '.join(recommendations) or 'none of these'}."
    )
    summary = {"estimators": metrics, "table": "\n\n".join(tables)}
    return Report("Estimators compared", answer, sections, summary)


def _build_toy_target(config: Config) -> _Target:
    toy, key = config.get_toy_problem(), jax.random.key(config.seed)

    def build_candidate(name: str, estimator: Any) -> Candidate:
        count = config.get_draw_count(estimator)
        candidate = diagnostics.candidate(key, estimator, toy, toy.params, count)
        return candidate.warmed_up(key, toy.params, 500)

    def build_reference(objective: str) -> tuple[str, Candidate]:
        particles = config.num_particles if objective == "bound" else 1
        exact = functools.partial(toy.exact, objective=objective, num_particles=particles)
        gradient = jax.jit(jax.grad(lambda params: exact(params).mean()))(toy.params)
        linear = Candidate(lambda params, *_: mcvae.Estimate(optax.tree.vdot(gradient, params)))
        return "the exact gradient", linear

    description = f"a toy problem with {toy.kinds[0]} latents"
    return _Target(description, toy.params, build_candidate, build_reference)


def _build_model_target(config: Config) -> _Target:
    trained = load_model(config.to_model_config(), Path())
    x = trained.observe_examples(config.batch_size)

    def build_candidate(name: str, estimator: Any) -> Candidate:
        return trained.build_candidate(name, config.get_draw_count(estimator), lambda _: x)

    def build_reference(objective: str) -> tuple[str, Candidate]:
        q, is_bound = trained.model.posterior(trained.params, x), objective == "bound"
        names = ("dreg", "vimco") if is_bound else ("pathwise", "local_expectation", "rloo")
        name = next(n for n in names if not ESTIMATORS[n].declaration.find_unsupported_feature(q))
        return f"independent gradients of {name}", build_candidate(name, ESTIMATORS[name])

    return _Target(str(trained), trained.params, build_candidate, build_reference)


def _compute_digests(config: Config) -> Inputs:
    return compute_input_digests(config.to_model_config()) if config.checkpoint else {}


_DESCRIPTION = "Compare estimators' bias, variance and cost."
EXPERIMENT = Study(_DESCRIPTION, Config, run_study, resolve_estimators, _compute_digests)
