"""The settings of a training run."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import optax

from mcvae import data, models
from mcvae._core.errors import UsageError
from mcvae._core.settings import setting
from mcvae.objectives import ObjectiveFunction
from mcvae.runs.config.model import build_model, check_model_settings_used
from mcvae.runs.config.objective import ObjectiveConfig, build_objective, parse_annealed_options
from mcvae.training.optimizers import OPTIMIZERS

MAX_PARTICLES = 10**7

_DEPENDENT_SETTINGS = ("activation", "num_samples", "num_particles")


@dataclasses.dataclass(frozen=True)
class TrainConfig(ObjectiveConfig):
    """All settings that determine a trained model.

    A subclass may add settings, and override `load_data`, `build_model`, `objective` and
    `build_optimizer`. config.json names the subclass, and `open_run` restores it.
    """

    # The command line's defaults for the built-in model on the bundled digits.
    defaults_for_digits: ClassVar[Mapping[str, Any]] = {}

    cross_fit: bool = setting(
        False, "Train 1 / validation_fraction models, each with one fold of the rows held out."
    )
    fold_assignment: str = setting(
        "content",
        "What determines a row's fold. Only a run of format 2 can use index.",
        choices=("content", "index"),
    )
    steps: int = setting(2000, "Optimizer steps.", least=1, below=2**31)
    epochs: int | None = setting(None, "Passes over the data, instead of --steps.", least=1)
    patience: int | None = setting(
        None,
        "Keep the best state on validation data; stop after this many logs without improvement.",
        least=1,
    )
    batch_size: int = setting(128, "Examples per step.", least=1)
    optimizer: str = setting("adam", "The update rule.", choices=tuple(OPTIMIZERS))
    learning_rate: float = setting(1e-3, "The optimizer's learning rate.", above=0)
    weight_decay: float = setting(0.0, "The decay per step, as a multiple of the rate.", least=0)
    schedule: str = setting("constant", "The rate schedule.", choices=("constant", "cosine"))
    eval_particles: int = setting(
        25,
        "Particles for the final NLL: 5000 for a paper, 0 to skip it.",
        least=0,
        most=MAX_PARTICLES,
    )
    track_variance: tuple[str, ...] = setting(
        (), "Estimators whose gradient variance is logged; own is the run's estimator."
    )
    log_every: int = setting(200, "Steps between rows of metrics.jsonl.", least=1)
    checkpoint_seconds: float = setting(
        60.0, "Seconds between checkpoints.", least=0, affects_result=False
    )
    tensorboard: bool = setting(False, "Also write TensorBoard logs.", affects_result=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        has_validation = self.validation or self.validation_fraction
        if self.patience and not has_validation:
            raise UsageError("`patience` needs `validation_fraction`; it never uses the test set")
        if not (has_validation or self.test_fraction):
            raise UsageError("with no `test_fraction`, hold out a `validation_fraction`")
        if self.cross_fit and self.validation_fraction < 0.05:
            raise UsageError("`cross_fit` needs `validation_fraction=0.05` or more")

    @classmethod
    def from_resolved(cls, values: Mapping[str, Any]) -> Self:
        """Inverts `resolved`: returns the config of `values`, with dependent defaults unset."""
        config = cls.from_dict(values)
        unset: Any = dict.fromkeys(_DEPENDENT_SETTINGS)
        defaults = dataclasses.replace(config, **unset).resolved()
        unset = {name: None for name in unset if values[name] == defaults[name]}
        return dataclasses.replace(config, **unset)

    def length(self) -> dict[str, int]:
        return {"epochs": self.epochs} if self.epochs else {"steps": self.steps}

    def is_extendable(self) -> bool:
        anneals_until_end = parse_annealed_options(self) and self.anneal_steps is None
        return self.schedule == "constant" and not anneals_until_end

    @property
    def folds(self) -> int:
        """The number of models that the run trains."""
        return round(1 / self.validation_fraction) if self.cross_fit else 1

    def num_steps(self, statistics: data.DataStatistics) -> int:
        """Returns the number of steps. With `epochs`, it depends on `statistics.num_examples`."""
        if self.epochs is None:
            return self.steps
        if (steps := self.epochs * max(1, statistics.num_examples // self.batch_size)) >= 2**31:
            raise UsageError(f"`epochs={self.epochs}` is {steps:,} steps, above the limit of 2^31")
        return steps

    def check_settings_used(self) -> None:
        """Raises `UsageError` for a non-default setting that would have no effect."""
        if self.epochs and self.steps != type(self).steps:
            raise UsageError("give `steps` or `epochs`, not both")
        if type(self).build_model is TrainConfig.build_model:
            check_model_settings_used(self)

    def _split_validation(self, dataset: data.Dataset) -> data.Dataset:
        dataset = super()._split_validation(dataset)
        if self.cross_fit and self.fold_assignment == "content":
            return dataset.split_by_content(self.folds, self.split_seed)[0]
        return dataset

    def build_model(self, statistics: data.DataStatistics) -> models.Model:
        """Returns the model for data with `statistics`."""
        return build_model(self, statistics, expects_missing=self.hide_cells > 0)

    def objective(self, statistics: data.DataStatistics) -> ObjectiveFunction:
        """Returns the objective, which holds the model, for data with `statistics`."""
        model = self.build_model(statistics)
        return build_objective(self, model, self.num_steps(statistics))

    def build_optimizer(self, learning_rate: Any, steps: int) -> optax.GradientTransformation:
        """Returns the optimizer for a run of `steps` steps. `learning_rate` may be a tracer."""
        decay_steps = steps if self.schedule == "cosine" else None
        return OPTIMIZERS[self.optimizer](learning_rate, decay_steps, self.weight_decay)
