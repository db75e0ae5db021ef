"""Estimates a trained model's held-out log likelihood, and the tightness of that estimate."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

import mcvae
from mcvae import figure
from mcvae.data.batches import count_examples, take_examples
from mcvae.models.optional_methods import OptionalMethods, get_optional_method
from mcvae.models.protocol import log_joint
from mcvae.runs import Report, Section, Study, setting
from mcvae.runs.config.training import MAX_PARTICLES
from mcvae.runs.metrics import FINAL_DRAWS, compute_held_out_metrics
from mcvae.training import ImportanceSampling

from .report import page, plots
from .support import trained_model
from .support.trained_model import TrainedModel, check_config, compute_input_digests


@dataclasses.dataclass(frozen=True)
class Config(trained_model.TrainedModelConfig):
    eval_particles: int = setting(
        5000, "Particles for importance sampling.", least=1, most=MAX_PARTICLES
    )
    refined_particles: int = setting(
        1000,
        "Particles from a Laplace proposal, for Gaussian latents; 0 skips it.",
        least=0,
        most=MAX_PARTICLES,
    )
    ais_examples: int = setting(50, "Real and simulated examples for AIS; 0 skips it.", least=0)
    ais_chains: int = setting(4, "Chains per example.", least=1, most=10**4)
    ais_temperatures: int = setting(500, "Steps from q to the posterior.", least=1, most=10**7)
    ais_leapfrog: int = setting(10, "Leapfrog steps per transition.", least=1, most=10**4)


def run_study(config: Config, directory: Path) -> Report:
    trained = trained_model.load_model(config, directory)
    *_, (split, evaluator) = trained.setup.evaluators.items()  # The test set, if there is one.
    sampling = evaluator.importance_sampling(trained.params, config.eval_particles, config.seed)
    summary = compute_held_out_metrics(trained.setup, trained.params, config.seed, FINAL_DRAWS)
    summary |= {f"{split}_nll": sampling.nll, **sampling.weight_metrics()}
    answer = (
        f"The {split} NLL of {trained} is at most {figure(sampling.nll)} nats, with "
        f"{config.eval_particles:,} particles (standard error over "
        f"{len(sampling.log_likelihood):,} examples)."
    )
    is_gaussian = isinstance(trained.compute_example_posterior(), mcvae.Normal)
    if (particles := config.refined_particles) and is_gaussian:
        refined = evaluator.importance_sampling(trained.params, particles, config.seed, "laplace")
        gain = mcvae.average(refined.log_likelihood - sampling.log_likelihood)
        summary |= {f"{split}_nll_refined": refined.nll, "refinement_gain": gain}
        answer += (
            f" With {particles:,} from a Laplace proposal it is at most {figure(refined.nll)}, "
            f"which is lower by {figure(gain)}."
        )
    sections = [_build_weights_section(sampling, summary)]
    if config.ais_examples and is_gaussian:
        x = take_examples(evaluator.examples, slice(config.ais_examples))
        metrics = _compute_ais_metrics(config, trained, x, sampling)
        text = (
            f"AIS on the first {config.ais_examples} examples, with {config.ais_chains} chains "
            f"and {config.ais_temperatures} temperatures. Its gain is how much it tightens "
            "importance sampling's bound on the same examples. If the model can simulate "
            "examples, a reverse run bounds log p(x) from above, which bounds the error of AIS on "
            "simulated data. Errors are over examples."
        )
        table = page.build_metrics_table(metrics)
        sections.append(Section("ais", "Annealed importance sampling", text, table=table))
        summary |= metrics
    summary["stderr_over"] = "examples"
    return Report("Held-out log likelihood", answer, sections, summary)


def _build_weights_section(sampling: ImportanceSampling, summary: dict[str, Any]) -> Section:
    chart, (nll_ax, samples_ax) = plots.create_panels(2, 2.6)
    nll_ax.hist(-sampling.log_likelihood, 40)
    nll_ax.set(xlabel="upper bound on an example's NLL (nats)", ylabel="examples")
    samples_ax.hist(sampling.effective_samples, 40)
    samples_ax.set(xlabel="effective samples")
    text = (
        "Each NLL is an upper bound, which is loose with few effective samples. A dominant weight "
        "is over half of the sum. The plots use the encoder as the proposal, as papers do."
    )
    return Section("weights", "Importance sampling", text, chart, page.build_metrics_table(summary))


def _compute_ais_metrics(
    config: Config, trained: TrainedModel, x: Any, sampling: ImportanceSampling
) -> dict[str, Any]:
    model, params = trained.model, trained.params

    @jax.jit
    def run_ais(params: Any, key: jax.Array, x: Any, z: Any = None) -> Any:
        counts = config.ais_chains, config.ais_temperatures, config.ais_leapfrog
        f = functools.partial(log_joint, model, params, x)
        return mcvae.ais(key, f, model.posterior(params, x), *counts, posterior_draw=z)

    keys = jax.random.split(jax.random.key(config.seed), 4)
    result, count = run_ais(params, keys[0], x), count_examples(x)
    metrics = {
        "ais_nll": mcvae.average(-result.log_likelihood),
        "ais_gain": mcvae.average(result.log_likelihood - sampling.log_likelihood[:count]),
        "ais_acceptance": float(np.mean(result.acceptance)),
    }
    if (simulate := get_optional_method(model, OptionalMethods.simulate)) is None:
        return metrics
    try:
        simulated_x, z = simulate(params, keys[1], count)
    except NotImplementedError:  # A user's likelihood need not implement `sample`.
        return metrics
    lower, upper = run_ais(params, keys[2], simulated_x), run_ais(params, keys[3], simulated_x, z)
    return metrics | {
        "bdmc_lower": mcvae.average(lower.log_likelihood),
        "bdmc_upper": mcvae.average(upper.log_likelihood),
        "bdmc_gap": mcvae.average(upper.log_likelihood - lower.log_likelihood),
    }


_DESCRIPTION = "Estimate a run's held-out NLL by importance sampling and AIS."
EXPERIMENT = Study(_DESCRIPTION, Config, run_study, check_config, compute_input_digests)
