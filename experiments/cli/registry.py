"""The experiments, by name."""

from mcvae._core.errors import UsageError
from mcvae._core.settings import resolve_name
from mcvae.runs import Study, Training

from .. import analytic, apply, batch_size, compare, evaluate, hit_or_miss, nvil, sample_size, vae

_MODULES = hit_or_miss, vae, nvil, compare, sample_size, batch_size, analytic, evaluate, apply
EXPERIMENTS: dict[str, Study | Training] = {
    module.__name__.rpartition(".")[2]: module.EXPERIMENT for module in _MODULES
}


def find_experiment(name: str) -> Study | Training:
    """Returns the built-in experiment `name`, or imports it if it is package.module:name."""
    experiment = resolve_name("experiment", name, EXPERIMENTS)
    if not isinstance(experiment, Study | Training):
        raise UsageError(f"`experiment={name}` must be an mcvae.runs.Training or Study")
    return experiment
