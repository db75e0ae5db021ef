"""Wraps training and a trained model in the interface of a scikit-learn estimator."""

import dataclasses
import inspect
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn import base, exceptions, utils

from mcvae import runs
from mcvae._core.errors import UsageError, emit_run_warning
from mcvae._core.numerics import validate_positive_int
from mcvae.autoencoder import sampling
from mcvae.autoencoder.format_2 import build_posterior
from mcvae.autoencoder.posterior import (
    TRAINING_ROWS_WARNING,
    ImputedBatch,
    Posterior,
    compute_interval,
)
from mcvae.autoencoder.rows import Rows, needs_labels, read_rows
from mcvae.data.labels import UNLABELED
from mcvae.data.tables.columns import UNMODELED_KINDS, format_missing_markers
from mcvae.runs import SavedRun, TrainConfig, defaults, lifecycle
from mcvae.runs.config.data import DatasetReader, InMemorySource
from mcvae.runs.storage.checksummed_files import CHECKSUMS
from mcvae.runs.storage.directory import RunDirectory

_RUN_FILES = (CHECKSUMS, "config.json", "data.json", "metrics.jsonl", "summary.json")
_MAX_ROWS_WITHOUT_PROGRESS = 20_000
_MAX_CROSS_FITTED_PIXELS = 64 * 64 * 3
_DEFAULTS = {f.name: f.default for f in dataclasses.fields(TrainConfig) if f.name != "dataset"}
_PARAMETERS = "random_state", *_DEFAULTS


class NotFittedError(UsageError, exceptions.NotFittedError):
    """An `Autoencoder` was used before `fit` or `load`."""


class Autoencoder(base.ClassNamePrefixFeaturesOutMixin, base.TransformerMixin, base.BaseEstimator):
    """Trains a VAE on a table or on images, and then embeds, imputes, scores and samples.

    Inputs and outputs have your units, row order and column names. An input may be a DataFrame, an
    array, or the path of a file or of a directory of images.

    Args:
        random_state: An integer or a NumPy `RandomState`, which overrides the setting `seed`.
        **settings: Any flags of a training run, such as `latent_size=8`. The others get defaults
            that suit the data.

    Attributes:
        run_: After `fit` or `load`, the `SavedRun`, with its settings, state and metrics.
    """

    run_: SavedRun
    random_state: Any = None

    def __init__(self, *, random_state: Any = None, **settings: Any) -> None:
        self._settings: dict[str, Any] = {}
        self.set_params(random_state=random_state, **settings)

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        settings = self._settings if self.random_state is None else self.get_params()
        return f"Autoencoder({', '.join(f'{name}={x!r}' for name, x in settings.items())})"

    def fit(self, data: Any, y: object = None, show_progress: bool | None = None) -> Self:
        """Trains on `data`, with a fraction held out for validation.

        It warns of any column that is not modeled, and of any string that is read as missing.

        Args:
            data: The examples.
            y: Ignored.
            show_progress: Whether to print how the columns were read, and the training progress. By
                default, only for over 20,000 rows.

        Returns:
            This object.
        """
        if data is None:
            raise UsageError("`data` must be a DataFrame, an array or a path, got None")
        is_path = isinstance(data, str | os.PathLike)
        reader = DatasetReader(None if is_path else data)
        source = data if is_path else InMemorySource.classify(data).value
        settings = {**self._settings, "dataset": source}
        if isinstance(self.random_state, np.random.RandomState):
            settings["seed"] = self.random_state.randint(2**31)
        elif self.random_state is not None:
            settings["seed"] = self.random_state % 2**31
        no_test_set = {"test_fraction": 0.0} if settings.get("validation_fraction") != 0 else {}
        # A named data set has no summary, and keeps its protocol.
        if summary := defaults.summarize_user_data(TrainConfig, no_test_set | settings, reader):
            # Unlike the command line, this also cross-fits images, so that their scores are fair.
            if not summary.is_table(settings.keys()) and defaults.is_cross_fit_suitable(
                summary, settings.keys(), _MAX_CROSS_FITTED_PIXELS
            ):
                settings["cross_fit"] = True
            settings = defaults.apply_data_defaults(TrainConfig, no_test_set | settings, summary)
        is_large = summary is not None and summary.row_count > _MAX_ROWS_WITHOUT_PROGRESS
        config = TrainConfig(**settings)
        with tempfile.TemporaryDirectory() as directory:
            verbose = is_large if show_progress is None else show_progress
            results = lifecycle.read_and_train(config, reader, directory, verbose)
            self._open_run(directory, trust_code=True)
        _warn_of_omissions(self.run_)
        for message in results.get("cautions", ()):
            emit_run_warning(message)
        if summary and not (is_large or summary.has_chance_duplicates or config.cross_fit):
            self._training_hashes = self._posterior.hash_rows(self._read_rows(data))
        return self

    def transform(self, rows: Any) -> np.ndarray:
        """Returns the mean of each row's q(z | x), as (rows, latents)."""
        return self._posterior.embed(self._read_rows(rows))

    def impute(
        self,
        rows: Any,
        num_imputations: int | None = None,
        *,
        num_particles: int | None = None,
        seed: int = 0,
    ) -> Any:
        """Imputes the missing cells, and leaves the others unchanged.

        Args:
            rows: Examples with NaN or empty cells.
            num_imputations: If not None, the number of copies to impute with independent draws.
            num_particles: Draws of z per row: by default 1,000, and fewer above 10,000 rows.
            seed: The seed of the draws.

        Returns:
            An object like `rows`, with each missing cell's posterior mean or most probable class;
            or a list of the copies. A table file is returned as a `pyarrow.Table`.
        """
        inputs = self._read_rows(rows)
        if num_imputations is None:
            batches = self._posterior.impute(inputs, num_particles, seed, 0)
            return _fill_copies(inputs, batches, lambda batch: [batch.estimate], 1)[0]
        count = validate_positive_int("num_imputations", num_imputations)
        batches = self._posterior.impute(inputs, num_particles, seed, count, count)
        return _fill_copies(inputs, batches, lambda batch: batch.imputations, count)

    def impute_interval(
        self, rows: Any, level: float = 0.9, *, num_particles: int | None = None, seed: int = 0
    ) -> tuple[Any, Any]:
        """Computes a predictive interval for each missing number.

        Args:
            rows, num_particles, seed: As for `impute`.
            level: The probability that an interval contains the true value.

        Returns:
            (low, high), each like the result of `impute`. Both have a category's estimate.
        """
        inputs = self._read_rows(rows)
        batches = self._posterior.impute(inputs, num_particles, seed)
        low, high = _fill_copies(
            inputs, batches, lambda batch: compute_interval(batch, inputs, level), 2
        )
        return low, high

    def score_samples(
        self,
        rows: Any,
        *,
        return_stderr: bool = False,
        num_particles: int | None = None,
        seed: int = 0,
    ) -> Any:
        """Estimates log p(x) of each row. An unusual row has a low score.

        A missing number counts as a density of 1 / its column's standard deviation, and an
        impossible cell as -100.

        Args:
            rows, num_particles, seed: As for `impute`.
            return_stderr: Whether to return each score's standard error over particles too.

        Returns:
            One number per row, or (scores, standard errors).
        """
        inputs, hashes = self._read_rows(rows), self._training_hashes
        if len(hashes) and np.isin(self._posterior.hash_rows(inputs), hashes).any():
            emit_run_warning(TRAINING_ROWS_WARNING)
        scores, stderrs = self._posterior.score(inputs, num_particles, seed)
        return (scores, stderrs) if return_stderr else scores

    def score(self, rows: Any, y: object = None) -> float:
        """Returns the mean of `score_samples`."""
        return float(self.score_samples(rows).mean())

    def sample(self, count: int, seed: int = 0, *, label: object = None) -> Any:
        """Draws new examples.

        Args:
            count: The number of examples.
            seed: The seed of the draws.
            label: If not None, every example is drawn with this label.

        Returns:
            The modeled columns and any label, in the type of object that the model was trained
            on. Each has its dtype, decimal places and observed range.
        """
        examples = sampling.draw_examples(self._posterior, count, seed, label)
        return sampling.format_samples(self.run_, *examples)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the run to the new or empty directory `folder`, for `load` or `--checkpoint`."""
        run = self._posterior.run
        if (target := RunDirectory(folder)).read_config() is not None:
            raise FileExistsError(f"{target.path} holds a run already; save to another directory")
        if run.statistics.row_checksums and run.config.cross_fit:
            emit_run_warning(
                "the copy omits format 2's row checksums, so it scores its training rows higher "
                "than new ones; fit again to score those"
            )
        with target:
            self._write_files(target.path)

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        allow_changes: bool = False,
        *,
        trust_code: bool = False,
    ) -> Self:
        """Opens a saved run.

        Args:
            folder: The directory of any training run.
            allow_changes, trust_code: As for `mcvae.runs.open_run`.

        Returns:
            The fitted `Autoencoder`.
        """
        model = cls()._open_run(folder, allow_changes=allow_changes, trust_code=trust_code)
        settings = {name: getattr(model.run_.config, name) for name in _DEFAULTS}
        del settings["fold_assignment"]  # A new fit is of the current format.
        return model.set_params(**{n: x for n, x in settings.items() if x != _DEFAULTS[n]})

    @property
    def n_features_in_(self) -> int:
        """The number of columns in the training data, or of values in an image."""
        statistics = self._posterior.run.statistics
        return len(statistics.schema) or statistics.mean.size

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the training data's columns, if it had any."""
        columns = sorted(self._posterior.run.statistics.schema, key=lambda column: column.index)
        names = [column.name for column in columns if not column.has_integer_name]
        is_numbered = names == [str(index + 1) for index in range(len(names))]
        if not names or len(names) < len(columns) or (is_numbered and not columns[0].has_header):
            raise AttributeError("the training data had no column names")
        return np.array(names, object)

    @property
    def column_types_(self) -> dict[str, str]:
        """The kind of each column, by name."""
        return {column.name: column.kind for column in self._posterior.run.statistics.schema}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Returns `random_state` and the settings that were passed."""
        return {"random_state": self.random_state, **self._settings}

    def set_params(self, **settings: Any) -> Self:
        """Changes settings for the next `fit`, and returns this object."""
        if names := sorted(set(settings) - set(_PARAMETERS)):
            raise UsageError(f"Autoencoder has no setting {names[0]!r}; it takes a run's flags")
        self.random_state = settings.pop("random_state", self.random_state)
        self._settings |= settings
        return self

    def __sklearn_tags__(self) -> utils.Tags:
        inputs = utils.InputTags(allow_nan=True, categorical=True, string=True, sparse=True)
        transformer = utils.TransformerTags(preserves_dtype=["float32"])
        return utils.Tags(None, utils.TargetTags(False), transformer, input_tags=inputs)

    def __getstate__(self) -> dict[str, Any]:
        derived_names = "run_", "_run_posterior", "_training_hashes"
        return {name: value for name, value in vars(self).items() if name not in derived_names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ |= state
        if "_files" in state:
            with tempfile.TemporaryDirectory() as directory:
                self._write_files(Path(directory))
                self._open_run(directory, trust_code=True)  # Unpickling can run any code.

    @property
    def _posterior(self) -> Posterior:
        if "run_" not in vars(self):
            raise NotFittedError("this Autoencoder is not fitted; call fit, or Autoencoder.load")
        return self._run_posterior

    @property
    def _n_features_out(self) -> int:
        x = self._posterior.run.statistics.blank_batch(with_labels=False)
        label = np.full(1, UNLABELED, np.int32) if needs_labels(self.run_) else None
        return self._posterior.embed(Rows(x, x, label)).shape[1]

    def _read_rows(self, rows: Any) -> Rows:
        return read_rows(self._posterior.run, rows)

    def _open_run(self, directory: str | os.PathLike[str], **options: Any) -> Self:
        self.run_ = runs.open_run(directory, **options)
        self._run_posterior, statistics = build_posterior(self.run_), self.run_.statistics
        self._files = _read_run_files(Path(directory).expanduser())
        # These stay in memory: neither `save` nor a pickle holds anything for each row.
        hashes = statistics.row_checksums[: statistics.num_examples]
        self._training_hashes = np.array(() if self.run_.config.cross_fit else hashes)
        if statistics.row_checksums:
            with tempfile.TemporaryDirectory() as staging:
                self._write_files(Path(staging))
                RunDirectory(staging).write_json("data.json", statistics.to_json())
                self._files = _read_run_files(Path(staging))
        return self

    def _write_files(self, directory: Path) -> None:
        for name, content in self._files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)


# scikit-learn and `help` read the settings from the signature.
Autoencoder.__signature__ = inspect.Signature(
    [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=...) for name in _PARAMETERS]
)


def _read_run_files(directory: Path) -> dict[str, bytes]:
    paths = [*(directory / name for name in _RUN_FILES), *directory.glob("checkpoints/[0-9]*/**/*")]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths if path.is_file()}


def _warn_of_omissions(run: SavedRun) -> None:
    """Warns of the columns and cells that `run` excluded although no setting asked for it."""
    config, schema = run.config, run.statistics.schema
    typed_names = [text.rpartition("=")[0].strip() for text in config.column_types]
    explicit_names = (*config.drop_columns, *typed_names, config.label_column)
    casefolded_names = {str(name).casefold() for name in explicit_names}
    names = [
        f"{column.name!r} ({column.kind})"
        for column in schema
        if column.kind in UNMODELED_KINDS and column.name.casefold() not in casefolded_names
        if column.kind != "carried" or not config.columns
    ]
    if names:
        emit_run_warning(
            f"not modeled, imputed or scored: {', '.join(names)}; `column_types` overrides that"
        )
    if not config.missing_values and (markers := format_missing_markers(schema)):
        emit_run_warning(f"read as missing cells: {markers}; `missing_values` overrides that")


def _fill_copies(
    rows: Rows, batches: Iterable[ImputedBatch], select: Callable[[ImputedBatch], Any], count: int
) -> list[Any]:
    """Returns `count` copies of `rows`, each imputed from one of the arrays of `select(batch)`."""
    copies = np.full((count, len(rows), rows.x[0].size), np.nan)
    for batch in batches:
        copies[:, batch.indices] = select(batch)
    return [rows.fill_missing(values.reshape(rows.x.shape)) for values in copies]
