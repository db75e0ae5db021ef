"""A sigmoid belief net, trained with NVIL."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

import mcvae
from mcvae import figure
from mcvae.data.batches import take_examples
from mcvae.objectives import ELBO, Variables
from mcvae.runs import FinishedRun, Report, Section, TrainConfig, Training, with_defaults

from .report import plots

_PAIR_COUNT = 16
_WARMUP_STEPS = 16


@with_defaults(
    latent="bernoulli",
    latent_size=(200,),
    hidden=(),
    likelihood="bernoulli",
    estimator="nvil",
    batch_size=100,
    steps=5000,
    log_every=500,
)
class Config(TrainConfig):
    pass


def extend_report(run: FinishedRun, report: Report) -> Report:
    if run.config.model is None:
        report = dataclasses.replace(report, title=f"A belief net on {run.config.dataset}")
    uses_nvil = isinstance(run.objective, ELBO) and run.objective.estimator is mcvae.nvil
    if not (uses_nvil and "encoder" in run.params):
        return report
    variances = _measure_baseline_variances(run)
    chart, (ax,) = plots.create_panels(height=1.9)
    label = "variance of the encoder's gradient, summed over its parameters"
    plots.plot_estimates(ax, variances, label)
    uncentered, *centered = (float(variance.value) for variance in variances.values())
    text = (
        "NVIL subtracts two baselines from f to reduce the gradient's variance. "
        "At the final parameters, on one training batch, the moving average c divides the "
        f"variance by {uncentered / centered[0]:.3g}, and the learned C(x) with c by "
        f"{uncentered / centered[1]:.3g}. Neither changes the mean. Bars are two standard errors "
        f"over {_PAIR_COUNT} pairs of gradients."
    )
    table = [["baseline", "variance"], *([name, figure(x)] for name, x in variances.items())]
    sections = [Section("baselines", "Effect of baselines", text, chart, table), *report.sections]
    return dataclasses.replace(report, sections=sections, summary={"gradient_variance": variances})


def _measure_baseline_variances(run: FinishedRun) -> dict[str, mcvae.Estimate]:
    variables, batch = run.state.variables, take_examples(run.train, slice(run.config.batch_size))
    zeroed = variables._replace(controls=jax.tree.map(lambda x: 0 * x, variables.controls))
    variants = {"none": (zeroed, False), "c": (zeroed, True), "C(x) + c": (variables, True)}
    return {
        name: mcvae.average(_compute_pair_variances(run.objective, variant, batch, center))
        for name, (variant, center) in variants.items()
    }


@functools.partial(jax.jit, static_argnums=0)
def _compute_pair_variances(objective: ELBO, variables: Variables, batch: Any, center: bool) -> Any:
    """Returns a variance estimate per pair of gradients. `center` enables the moving average."""
    data_key, key = jax.random.split(jax.random.key(0))
    x = objective.model.observe(data_key, batch)

    def step(carry: Any, key: jax.Array) -> Any:
        state, previous = carry

        def compute_mean(encoder: Any) -> Any:
            params = {**variables.params, "encoder": encoder}
            estimate = objective(Variables(params, variables.controls, state), key, x)
            return estimate.value.mean(), estimate.state

        gradient, state = jax.grad(compute_mean, has_aux=True)(variables.params["encoder"])
        terms = jax.tree.map(lambda a, b: jnp.square(a - b).sum() / 2, gradient, previous)
        return (jax.tree.map(lambda x: x * center, state), gradient), sum(jax.tree.leaves(terms))

    carry = jax.tree.map(jnp.zeros_like, (variables.estimator_state, variables.params["encoder"]))
    variances = jax.lax.scan(step, carry, jax.random.split(key, _WARMUP_STEPS + 2 * _PAIR_COUNT))[1]
    return variances[_WARMUP_STEPS + 1 :: 2]


_DESCRIPTION = "Train a sigmoid belief net with NVIL, or any estimator."
EXPERIMENT = Training(_DESCRIPTION, Config, extend_report)
