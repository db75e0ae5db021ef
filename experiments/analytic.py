"""Compares decoders whose expected loss has a closed form with a decoder that needs sampling."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

import mcvae
from mcvae import diagnostics, figure, training
from mcvae._core.errors import UsageError
from mcvae.data import Dataset
from mcvae.objectives.protocol import replace_model
from mcvae.runs import Report, Section, Study, TrainConfig, setting

from .report import comparisons, plots
from .support import trained_model
from .support.trained_model import TrainedModel, TrainedModelConfig, compute_input_digests

_LINEAR, _SAMPLED = "linear, Gaussian latents", "relu, sampled"
_DECODERS: dict[str, dict[str, Any]] = {
    _LINEAR: {"hidden": ()},
    "linear, Bernoulli latents": {"hidden": (), "latent": "bernoulli"},
    "linear, categorical latents": {"hidden": (), "latent": "categorical"},
    "cosines": {"activation": "cos"},
    "squares": {"activation": "square"},
    _SAMPLED: {"estimator": "pathwise"},
}


@dataclasses.dataclass(frozen=True)
class Config(TrainedModelConfig):
    decoder_steps: int = setting(1000, "Training steps for each decoder.", least=2, below=2**31)
    hidden_units: int = setting(64, "The width of each nonlinear model.", least=1, most=10**4)
    num_latents: int = setting(20, "Latent variables of each model.", least=1)
    num_repeats: int = setting(200, "Gradients per compared estimator.", least=8, most=10**6)


def run_study(config: Config, directory: Path) -> Report:
    trained = trained_model.load_model(config, directory)
    dataset = trained.setup.dataset.standardized()
    fits = {name: _fit_decoder(config, dataset, name) for name in _DECODERS}
    optimum = compute_ppca_log_likelihood(dataset.train, config.num_latents)
    gap = optimum - fits[_LINEAR]["train_elbo"]
    best = max(("cosines", "squares"), key=lambda name: fits[name]["elbo"].value)
    answer = (
        f"Yes: on {dataset.name}, a hidden layer of {best} needs no draws, and reaches a held-out "
        f"ELBO of {figure(fits[best]['elbo'])} at {fits[best]['ms_per_step']:.3g} ms per step, "
        f"against {figure(fits[_SAMPLED]['elbo'])} at {fits[_SAMPLED]['ms_per_step']:.3g} ms for "
        "the sampled MLP of the same width."
    )
    text = (
        "The best linear Gaussian model with one noise scale has a training log likelihood of "
        f"{optimum:.2f}, from the covariance's eigenvalues. The trained one has an exact training "
        f"ELBO of {fits[_LINEAR]['train_elbo']:.2f}, a gap of {gap:.2f} nats."
    )
    ppca_section = Section("ppca", "Comparison with probabilistic PCA", text)
    estimators, expansions_section = _compare_expansions(config, trained)
    sections = [_build_decoders_section(config, fits), ppca_section, expansions_section]
    summary = dict(decoders=fits, ppca_log_likelihood=optimum, ppca_gap=gap, estimators=estimators)
    return Report("Can the expectation be exact?", answer, sections, summary)


def compute_ppca_log_likelihood(examples: np.ndarray, latent_count: int) -> float:
    """Returns the maximum mean log likelihood of probabilistic PCA (Tipping and Bishop, 1999)."""
    x = examples.reshape(len(examples), -1) / (255 if examples.dtype == np.uint8 else 1)
    variances = np.linalg.eigvalsh(np.cov(x.T, bias=True))[::-1]
    principal, residual = variances[:latent_count], variances[latent_count:]
    log_determinant = np.log(principal).sum() + len(residual) * np.log(residual.mean())
    return float(-(log_determinant + len(variances) * (math.log(2 * math.pi) + 1)) / 2)


def _fit_decoder(config: Config, dataset: Dataset, name: str) -> dict[str, Any]:
    """Trains the model `_DECODERS[name]` on `dataset`, and returns its metrics."""
    settings: dict[str, Any] = {"likelihood": "gaussian", "estimator": "closed_form"}
    settings |= {"hidden": (config.hidden_units,), "latent_size": (config.num_latents,)}
    objective: Any = TrainConfig(**settings | _DECODERS[name]).objective(dataset.describe())
    likelihood = objective.model.likelihood.clone(per_feature=False)
    objective = replace_model(
        objective, dataclasses.replace(objective.model, likelihood=likelihood)
    )
    steps, batch_size = config.decoder_steps, min(128, len(dataset.train))
    optimizer = training.adam(5e-3, steps)
    fit = training.fit(objective, dataset, steps, batch_size, optimizer, config.seed)
    test = training.Evaluator(objective.model, dataset.test).elbo(fit.state.params, config.seed, 5)
    metrics = {"elbo": test["elbo"], "mse": test["mse"], "ms_per_step": 1e3 * fit.seconds / steps}
    if name == _LINEAR:
        key = jax.random.key(0)
        compute_elbo = jax.jit(
            lambda x: objective(fit.state.variables, key, objective.model.observe(key, x)).value
        )
        metrics["train_elbo"] = float(np.asarray(compute_elbo(dataset.train), np.float64).mean())
    return metrics


def _build_decoders_section(config: Config, fits: dict[str, Any]) -> Section:
    chart, (elbo_ax, time_ax) = plots.create_panels(2, 2.6, sharey=True)
    y, colors = -np.arange(len(fits)), [plots.COLORS[name == _SAMPLED] for name in fits]
    elbos = [fit["elbo"] for fit in fits.values()]
    elbo_ax.barh(y, [e.value for e in elbos], xerr=[2 * e.stderr for e in elbos], color=colors)
    elbo_ax.set(xlabel="held-out ELBO (nats)", yticks=y, yticklabels=list(fits))
    time_ax.barh(y, [fit["ms_per_step"] for fit in fits.values()], color=colors)
    time_ax.set(xlabel="ms per step")
    table = [["decoder", "ELBO", "squared error", "ms per step"]]
    for name, fit in fits.items():
        table.append([name, figure(fit["elbo"]), figure(fit["mse"]), f"{fit['ms_per_step']:.3g}"])
    text = (
        f"Each model has {config.num_latents} latent variables and a Gaussian likelihood with one "
        f"learned scale, and trains for {config.decoder_steps:,} steps. The nonlinear ones have "
        f"{config.hidden_units} hidden units in encoder and decoder. All but the last train with "
        "no latent noise. Errors are over examples; bars are two standard errors."
    )
    return Section("decoders", "Fit and time", text, chart, table)


def _compare_expansions(config: Config, trained: TrainedModel) -> tuple[dict[str, Any], Section]:
    x = trained.observe_examples(32)
    q = trained.model.posterior(trained.params, x)
    candidates = {
        name: trained.build_candidate(name, 1, lambda _: x)
        for name in ("pathwise", "local_expectation", "nvil", "delta_method", "taylor")
        if not mcvae.ESTIMATORS[name].declaration.find_unsupported_feature(q)
    }
    reference_name, reference = next(iter(candidates.items()))
    comparison = diagnostics.compare_candidates(
        jax.random.key(config.seed), candidates, reference, trained.params, config.num_repeats
    )
    text = (
        "Any decoder's Taylor expansion has an exact expectation. Measured at one draw on "
        f"{trained}, with bias from independent gradients of {reference_name}. taylor needs "
        "Bernoulli latents."
    )
    section = comparisons.build_section("expansions", "Expansions of a decoder", text, comparison)
    return comparisons.to_summary(comparison), section


def check_config(config: Config) -> None:
    dataset = trained_model.check_config(config).dataset
    if dataset.has_missing():
        raise UsageError(f"analytic needs data with no missing cells, but {dataset.name} has some")
    if not config.num_latents < (feature_count := dataset.train[0].size) <= 10_000:
        raise UsageError(
            f"analytic needs more features than --num_latents={config.num_latents} and at most "
            f"10,000, got {feature_count:,}"
        )


_DESCRIPTION = "Compare decoders whose expected loss is exact with a sampled one."
EXPERIMENT = Study(_DESCRIPTION, Config, run_study, check_config, compute_input_digests)
