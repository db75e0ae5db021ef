"""The data and compiled functions shared by runs that differ only in seed and learning rate."""

import dataclasses
import functools
import importlib.util
from typing import Any

import jax
import numpy as np

from mcvae._core.errors import UsageError
from mcvae._core.estimate import Estimate
from mcvae._core.numerics import make_seed_key
from mcvae.data import Dataset, DataStatistics
from mcvae.data.batches import Batch, count_examples, take_examples
from mcvae.models import check_model
from mcvae.models.checks import get_parameter_shapes
from mcvae.models.optional_methods import OptionalMethods, get_optional_method, prepare_examples
from mcvae.models.protocol import get_stored_examples, uses_labels
from mcvae.objectives.protocol import ObjectiveFunction, evaluate_objective, replace_model
from mcvae.runs import signals
from mcvae.runs.config.model import scale_statistics
from mcvae.runs.config.objective import resolve_estimator
from mcvae.runs.config.training import TrainConfig
from mcvae.runs.provenance import inputs
from mcvae.runs.storage import migrations
from mcvae.training import memory
from mcvae.training.devices import Devices
from mcvae.training.evaluation import Evaluator
from mcvae.training.loop import Loop, check_batch_size
from mcvae.training.step import TrainState, init_state
from mcvae.training.variance import VarianceMeter

_FOLD_BATCH_SIZE = 128
# Optimizing a function that runs once costs more time than it saves.
_UNOPTIMIZED = {"xla_backend_optimization_level": 0}
_PARAM_COPIES = 3  # The parameters, their gradient, and at least one moment.


def get_setup_key(config: Any) -> Any:
    """Returns a key that is equal for configs that can share a `TrainingSetup`.

    A user's subclass may read its seed or rate anywhere, so its runs share nothing.
    """
    return config if config.class_name() else dataclasses.replace(config, seed=0, learning_rate=1.0)


class TrainingSetup:
    """Loads the data and builds the objective. `validate` then rejects invalid settings.

    Attributes:
        train, held_out: The examples in the model's input format.
        steps: The number of training steps.
        warnings: Messages about the held-out data.
        inputs: The digests of the data.
    """

    def __init__(
        self, config: TrainConfig, devices: Devices | None = None, dataset: Dataset | None = None
    ) -> None:
        self.config, self.devices = config, devices or Devices()
        self.dataset, self._folds = _split_folds(config, dataset or config.load_data())
        self.statistics = scale_statistics(config, self.dataset.describe())
        self.steps, objective = config.num_steps(self.statistics), config.objective(self.statistics)
        self.with_labels = config.conditional or uses_labels(objective.model)
        self.inputs = inputs.compute_data_digests(self.statistics, self.with_labels)
        self.warnings: list[str] = []
        self._original_model = objective.model
        train = get_stored_examples(objective.model, self.dataset, self.with_labels)[0]
        model, self.train = prepare_examples(objective.model, train)
        self.held_out = self._prepare_held_out(self.dataset)
        self.model = prepare_examples(model, self.held_out)[0]
        self.objective = replace_model(objective, self.model)
        self._compiled_init = self.devices.jit(self._initialize_fold, compiler_options=_UNOPTIMIZED)

    def validate(self) -> None:
        """Raises the errors that training would raise for `config`, without compiling."""
        config = self.config
        check_batch_size(config.batch_size, count_examples(self._training_examples))
        if config.tensorboard and not importlib.util.find_spec("tensorboardX"):
            raise UsageError("`tensorboard` needs the tensorboard extra: pip install tensorboardX")
        if config.labeled is not None and not self.with_labels:
            raise UsageError("`labeled` has no effect on a model that uses no labels")
        self._check_memory("the model", get_parameter_shapes(self.model))
        check_model(self.model, self.train)
        _ = self.calls_of_f, self.tracked_calls_of_f  # Counting them traces each objective.

    def check_signals(self) -> None:
        """Raises `SignalExit` if any host has received a signal. Every host must call it."""
        signals.raise_if_signaled(self.devices.all_reduce_max(signals.get_received_signal()))

    @functools.cached_property
    def calls_of_f(self) -> int:
        """The number of calls of f per example and step."""
        return self._count_calls_of_f(self.objective)

    @functools.cached_property
    def tracked_calls_of_f(self) -> dict[str, int]:
        """`calls_of_f` for each estimator in `config.track_variance`."""
        return {name: self._count_calls_of_f(x) for name, x in self._tracked_objectives.items()}

    def _count_calls_of_f(self, objective: ObjectiveFunction) -> int:
        """Traces `objective`, checks that a step fits in memory, and returns its calls of f."""

        def evaluate_batch(batch: Batch) -> tuple[Estimate, Any]:
            key = make_seed_key(0)
            variables, x = objective.init(key, None, batch), self.model.observe(key, batch)
            return evaluate_objective(objective, variables, key, x, 0)[0], variables

        traced = jax.jit(evaluate_batch).trace(
            take_examples(self.train, slice(self.config.batch_size))
        )
        estimate, variables = traced.out_info
        peak_bytes = memory.get_max_array_bytes(traced.jaxpr) // len(self.devices.device_list)
        self._check_memory("a step", variables, peak_bytes)
        return estimate.num_evals

    def _check_memory(self, subject: str, variables: Any, peak_bytes: int = 0) -> None:
        setting_names = "`hidden`, `latent_size`, `batch_size`, `num_samples` or `num_particles`"
        byte_count = self.config.folds * (
            _PARAM_COPIES * memory.count_bytes(variables) + peak_bytes
        )
        memory.check_limit(subject, byte_count + memory.count_bytes(self.train), setting_names)

    def create_initial_state(self, config: TrainConfig) -> TrainState:
        """Returns the state at step 0 for `config.seed` and `config.learning_rate`."""
        example = take_examples(self.train, slice(1))
        states = [
            self._compiled_init(config.seed, fold, config.learning_rate, example)
            for fold in range(config.folds)
        ]
        return jax.device_get(TrainState.join_folds(states))

    @functools.cached_property
    def saved_statistics(self) -> DataStatistics:
        """`statistics`, with the distribution of a table's label."""
        label_model = self.dataset.fit_label_model(uses_features=not self.with_labels)
        return dataclasses.replace(self.statistics, label_model=label_model)

    @functools.cached_property
    def _training_examples(self) -> Batch:
        """`train`, and with `cross_fit` also `held_out`, which the other folds' models train on."""
        if self._folds is None:
            return self.train
        return jax.tree.map(lambda *parts: np.concatenate(parts), self.train, self.held_out)

    @functools.cached_property
    def loop(self) -> Loop:
        config = self.config
        return Loop(
            self.objective,
            config.build_optimizer(config.learning_rate, self.steps),
            self._training_examples,
            config.batch_size,
            self.devices,
            self._folds,
            config.folds,
        )

    @functools.cached_property
    def evaluator(self) -> Evaluator:
        # The size of fold 0 depends on the data's values, and compiled shapes must not.
        batch_size = _FOLD_BATCH_SIZE if self.config.cross_fit else None
        return Evaluator(self.model, self.held_out, self.devices, batch_size)

    @functools.cached_property
    def evaluators(self) -> dict[str, Evaluator]:
        """An evaluator for each held-out split. A reserved test set never affects training."""
        evaluators = {self.dataset.split: self.evaluator}
        if reserved := self.dataset.reserved:
            examples = self._prepare_held_out(reserved)
            evaluators["test"] = Evaluator(self.model, examples, self.devices)
        return evaluators

    def compute_gradient_variances(self, state: TrainState, seed: int) -> dict[str, Estimate]:
        """Returns the gradient variance at `state` of each estimator in `track_variance`."""
        return {f"variance_{name}": meter(state, seed) for name, meter in self._meters.items()}

    @functools.cached_property
    def _tracked_objectives(self) -> dict[str, ObjectiveFunction]:
        tracked = {}
        for name in self.config.track_variance:
            if name in ("own", self.config.estimator):
                tracked[self.config.estimator] = self.objective
            else:
                objective = _replace_estimator(self.config, name).objective(self.statistics)
                tracked[name] = replace_model(objective, self.model)
        return tracked

    @functools.cached_property
    def _meters(self) -> dict[str, VarianceMeter]:
        batch_size = self.config.batch_size
        return {
            name: VarianceMeter(objective, self.train, batch_size, objective is self.objective)
            for name, objective in self._tracked_objectives.items()
        }

    def _prepare_held_out(self, dataset: Dataset) -> Batch:
        """Returns the `test` split of `dataset` in the model's input format."""
        model = self._original_model
        if handle_outliers := get_optional_method(model, OptionalMethods.handle_outliers):
            dataset, warnings = handle_outliers(self.dataset, dataset)
            self.warnings += warnings
        return prepare_examples(model, get_stored_examples(model, dataset, self.with_labels)[1])[1]

    def _initialize_fold(
        self, seed: int, fold: int, learning_rate: float, example: Batch
    ) -> TrainState:
        optimizer = self.config.build_optimizer(learning_rate, self.steps)
        key = make_seed_key(seed)
        key = jax.lax.select(fold == 0, key, jax.random.fold_in(key, fold))
        return init_state(self.objective, optimizer, key, example)


def _split_folds(config: TrainConfig, dataset: Dataset) -> tuple[Dataset, np.ndarray | None]:
    """Returns `dataset`, and with `cross_fit` the fold of each training and validation example."""
    if not config.cross_fit:
        return dataset, None
    if (folds := migrations.get_legacy_folds(config, len(dataset.train))) is None:
        # Split again, since a subclass's `load_data` may have changed the values.
        dataset, folds = dataset.split_by_content(config.folds, config.split_seed)
    return dataset, np.pad(folds, (0, len(dataset.test)))


def _replace_estimator(config: TrainConfig, name: str) -> TrainConfig:
    """Returns `config` with estimator `name`, keeping any explicit draw or particle count."""
    new_config = config.with_estimator(name)
    if (estimator := resolve_estimator(new_config)) is None:
        return new_config
    declaration = estimator.declaration
    count = getattr(config, declaration.count_name)
    overrides: Any = {declaration.count_name: count and max(count, declaration.min_samples)}
    return dataclasses.replace(new_config, **overrides)
