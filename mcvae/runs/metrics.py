"""The held-out metrics of a run."""

from typing import Any

from mcvae._core.estimate import Estimate
from mcvae.models import Params
from mcvae.runs.setup import TrainingSetup

FINAL_DRAWS = 5
_VALIDATION_PARTICLES = 25


def compute_row_metrics(setup: TrainingSetup, params: Params, seed: int) -> dict[str, Any]:
    """Returns the held-out metrics of `params` for a row of metrics.jsonl."""
    metrics = compute_held_out_metrics(setup, params, seed)
    if setup.config.patience:
        result = setup.evaluator.importance_sampling(params, _VALIDATION_PARTICLES, seed)
        metrics["validation_nll"] = result.nll
    return metrics


def compute_held_out_metrics(
    setup: TrainingSetup, params: Params, seed: int, num_samples: int = 1
) -> dict[str, Any]:
    """Returns the ELBO and related metrics of `params`. Estimates are prefixed with their split."""
    metrics: dict[str, Any] = {}
    for split, evaluator in setup.evaluators.items():
        terms = evaluator.elbo(params, seed, num_samples)
        metrics |= {f"{split}_{n}" if isinstance(x, Estimate) else n: x for n, x in terms.items()}
    return metrics


def compute_final_metrics(setup: TrainingSetup, params: Params, seed: int) -> dict[str, Any]:
    """Returns the held-out metrics of `params` from `FINAL_DRAWS` draws, and the NLL."""
    metrics = compute_held_out_metrics(setup, params, seed, FINAL_DRAWS)
    num_particles = setup.config.eval_particles
    for split, evaluator in setup.evaluators.items() if num_particles else ():
        result = evaluator.importance_sampling(
            params, num_particles, seed, before_batch=setup.check_signals
        )
        metrics |= {f"{split}_nll": result.nll, "eval_particles": num_particles}
        metrics |= result.weight_metrics()
    return metrics
