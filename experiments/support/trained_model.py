"""The trained model that a study measures: a run's checkpoint, or a small model trained first."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from mcvae import runs
from mcvae._core.errors import UsageError
from mcvae.data import Batch
from mcvae.data.batches import take_examples
from mcvae.diagnostics import Candidate
from mcvae.distributions import Distribution
from mcvae.models import LATENTS, VAE, Model
from mcvae.objectives import ObjectiveFunction, Variables
from mcvae.objectives.protocol import evaluate_objective, replace_model
from mcvae.runs import SavedRun, Settings, TrainConfig, setting
from mcvae.runs.config.data import is_path
from mcvae.runs.config.objective import resolve_estimator
from mcvae.runs.provenance import inputs
from mcvae.runs.saved import compute_checkpoint_digests
from mcvae.runs.setup import TrainingSetup
from mcvae.runs.storage.directory import RunDirectory, find_reusable_directory
from mcvae.training.variance import WARMUP_STEPS

from .. import nvil, vae
from . import cache

_SMALL_CONFIGS: dict[str, Any] = {
    "gaussian": vae.Config(num_samples=1),
    "bernoulli": nvil.Config(steps=2000),
    "categorical": nvil.Config(steps=2000, latent="categorical", latent_size=(20,)),
}


@dataclasses.dataclass(frozen=True)
class TrainedModelConfig(Settings):
    checkpoint: str | None = setting(
        None, "A run directory. Without it, a small model is trained.", is_path=bool
    )
    data_dir: str | None = setting(
        None, "The data directory; by default the run's.", affects_result=False
    )
    dataset: str | None = setting(
        None, "A copy of the run's data, or the small model's (mnist_small).", is_path=is_path
    )
    latent: str | None = setting(
        None, "The small model's latents; gaussian by default.", choices=LATENTS
    )
    steps: int | None = setting(None, "The small model's training steps; default 2,000.", least=1)

    def build_train_config(self) -> Any:
        """Returns the config of the checkpoint's run, or of the small model."""
        overrides = {n: x for n in ("dataset", "steps", "latent") if (x := getattr(self, n))}
        if self.checkpoint is None:
            overrides |= {"seed": self.seed, "data_dir": self.data_dir, "eval_particles": 0}
            return dataclasses.replace(_SMALL_CONFIGS[self.latent or "gaussian"], **overrides)
        if conflicts := [name for name in overrides if name != "dataset"]:
            raise UsageError(f"--{conflicts[0]} is fixed by --checkpoint; omit it")
        config = cache.open_run(self.checkpoint, self).config
        return dataclasses.replace(config, data_dir=self.data_dir or config.data_dir, **overrides)


class TrainedModel(NamedTuple):
    """A saved run, and the setup that holds its model and data."""

    saved: SavedRun
    setup: TrainingSetup

    def __str__(self) -> str:
        config, description = self.saved.config, f"the model {type(self.model).__name__}"
        if isinstance(self.model, VAE) and config.model is None:
            sizes = (self.setup.statistics.mean.size, *config.hidden, *config.latent_size)
            is_mlp = config.decoder == config.encoder == "mlp"
            architecture = "-".join(map(str, sizes)) if is_mlp else config.decoder
            description = f"a {architecture} model with {config.latent} latents"
        return f"{description} after {self.saved.state.step:,} steps on {self.setup.dataset.name}"

    @property
    def model(self) -> Model:
        return self.setup.model

    @property
    def params(self) -> Any:
        return jax.device_put(self.saved.state.params)

    def observe_examples(self, count: int, held_out: bool = False) -> Batch:
        """Returns `model.observe` of the first `count` training or `held_out` examples."""
        examples = take_examples(
            self.setup.held_out if held_out else self.setup.train, slice(count)
        )
        return jax.jit(lambda batch: self.model.observe(jax.random.key(0), batch))(examples)

    def compute_example_posterior(self) -> Distribution:
        """Returns q for one example, for checks of its type and structure."""
        return self.model.posterior(self.params, self.observe_examples(1))

    def build_objective(self, estimator: str | None, count: int) -> ObjectiveFunction:
        """Returns the run's objective with `estimator` and `count` draws or particles."""
        config = _replace_estimator(self.saved.config, estimator, count)
        return replace_model(config.objective(self.saved.statistics), self.model)

    def build_candidate(
        self, estimator: str | None, count: int, sample_batch: Callable[[jax.Array], Batch]
    ) -> Candidate:
        """Returns the objective on `sample_batch(key)`. Trains controls that the run lacks."""
        objective = self.build_objective(estimator, count)

        def estimate(params: Any, controls: Any, state: Any, key: jax.Array) -> Any:
            batch_key, key = jax.random.split(key)
            variables = Variables(params, controls, state)
            return evaluate_objective(objective, variables, key, sample_batch(batch_key), None)[0]

        if estimator in (None, self.saved.config.estimator):
            return Candidate(estimate, *self.saved.state.variables[1:])
        example = take_examples(self.setup.train, slice(1))
        _, controls, state = jax.jit(objective.init)(jax.random.key(0), self.params, example)
        candidate = Candidate(estimate, controls, state)
        return candidate.warmed_up(jax.random.key(1), self.params, WARMUP_STEPS)


def load_model(config: TrainedModelConfig, directory: Path) -> TrainedModel:
    """Opens `config.checkpoint` or, if it is None, trains a small model under `directory`."""
    setup = _build_setup(config)
    if config.checkpoint is not None:
        return TrainedModel(cache.open_run(config.checkpoint, config), setup)
    print(f"Training a small model on {setup.config.dataset} first", flush=True)
    digests = inputs.compute_run_digests("train", setup.config, setup.inputs)
    workdir = find_reusable_directory(
        directory / "model",
        lambda path: RunDirectory(path).get_cached_summary(setup.config, digests),
    )
    runs.train(setup.config, workdir, show_progress=False)
    return TrainedModel(runs.open_run(workdir), setup)


def check_config(config: TrainedModelConfig, **overrides: Any) -> TrainingSetup:
    """Returns the validated setup of `config`. `overrides` are those of `_replace_estimator`."""
    setup = _build_setup(config, **overrides)
    setup.validate()
    return setup


def compute_input_digests(config: TrainedModelConfig) -> inputs.Inputs:
    """Returns the digests of the data, and of `config.checkpoint` and the user code it names."""
    digests = _build_setup(config).inputs
    if config.checkpoint is None:
        return digests
    return {**digests, **compute_checkpoint_digests(cache.open_run(config.checkpoint, config))}


def _build_setup(config: TrainedModelConfig, **overrides: Any) -> TrainingSetup:
    """Returns the setup. With a checkpoint, the data must be the data that it was trained on."""
    train_config = config.build_train_config()
    advice = "Name a copy with --dataset or --data_dir"
    try:
        dataset = cache.load_dataset(train_config)
    except (FileNotFoundError, UsageError) as error:
        if config.checkpoint is None or os.path.exists(train_config.dataset):
            raise
        raise UsageError(f"cannot find the run's data: {error}. {advice}") from error
    if overrides:
        train_config = _replace_estimator(train_config, **overrides)
    setup = TrainingSetup(train_config, None, dataset)
    recorded = RunDirectory(config.checkpoint).read_inputs() if config.checkpoint else {}
    if changed_inputs := inputs.find_changed_inputs(recorded, setup.inputs):
        raise UsageError(
            f"{inputs.format_changes(changed_inputs)} since {config.checkpoint} was trained, or "
            f"{train_config.dataset} is other data. {advice}"
        )
    return setup


def _replace_estimator(config: TrainConfig, estimator: str | None, count: int | None) -> Any:
    """Returns `config` with `estimator` and `count` draws or particles. None keeps a value."""
    config = config.with_estimator(estimator or config.estimator)
    overrides: Any = {"track_variance": ()}
    if count is not None and (function := resolve_estimator(config)) is not None:
        overrides[function.declaration.count_name] = count
    return dataclasses.replace(config, **overrides)
