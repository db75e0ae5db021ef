"""Training in a run directory: logging metrics, saving checkpoints, and bit-exact resuming."""

import contextlib
import itertools
import time
from collections.abc import Sequence
from typing import Any

from mcvae._core.estimate import Estimate, average
from mcvae.runs import signals
from mcvae.runs.config.training import TrainConfig
from mcvae.runs.early_stopping import EarlyStopping
from mcvae.runs.experiment import FinishedRun
from mcvae.runs.metrics import compute_final_metrics, compute_row_metrics
from mcvae.runs.progress import Progress
from mcvae.runs.setup import TrainingSetup
from mcvae.runs.storage import checkpoints, migrations
from mcvae.runs.storage.directory import RunDirectory
from mcvae.runs.training_warnings import find_training_warnings
from mcvae.training.loop import Block, Diverged
from mcvae.training.step import TrainState


class Run:
    """A run in progress. Its `directory` is None on all hosts but the first.

    Attributes:
        state: The state on the host, as of the last row or checkpoint.
        seconds: Time spent in train steps, without compilation or evaluation.
        divergence: The error, if the run has diverged.
    """

    def __init__(
        self, setup: TrainingSetup, config: TrainConfig, directory: RunDirectory | None
    ) -> None:
        self.setup, self.config, self.directory = setup, config, directory
        self.state: TrainState = setup.create_initial_state(config)
        self.seconds = 0.0
        self.divergence: Diverged | None = None
        self._unlogged: dict[str, list[float]] = {}
        self._early_stopping = EarlyStopping(config.patience)
        if directory is not None:
            self._resume(directory)
            if not migrations.has_legacy_statistics(config, directory.path):
                directory.write_json("data.json", setup.saved_statistics.to_json())
        self.state = setup.devices.broadcast_from_first_host(self.state)
        if config.patience:
            self._early_stopping.synchronize_hosts(setup.devices, self.state)

    @property
    def step(self) -> int:
        return int(self.state.step)

    @property
    def has_ended(self) -> bool:
        """Whether the run has diverged or stopped early."""
        return self.divergence is not None or self._early_stopping.should_stop

    @property
    def selected_state(self) -> TrainState:
        """The state to evaluate: the best on validation data, or else the last."""
        return self._early_stopping.best_state or self.state

    def is_log_step(self, step: int) -> bool:
        """Returns whether an uninterrupted run logs a row of metrics at `step`."""
        return step % self.config.log_every == 0 or step == self.setup.steps

    def record_block(self, block: Block, index: int) -> None:
        """Accumulates the metrics of `block`, in which this run has the index `index`."""
        self.divergence = block.find_divergence(index)
        self.seconds += block.seconds
        for name, values in block.metrics.items():
            self._unlogged.setdefault(name, []).extend(values[index].tolist())

    def log_metrics(self) -> dict[str, Any]:
        """Writes a row of metrics for the current state, and returns it."""
        setup, seed = self.setup, self.config.seed
        row: dict[str, Any] = {"step": self.step, "seconds": self.seconds}
        row |= {f"train_{name}": average(self._unlogged[name]) for name in sorted(self._unlogged)}
        row |= compute_row_metrics(setup, self.state.params, seed)
        if self.config.patience:
            self._early_stopping.update(self.state, float(row["validation_nll"].value))
        row |= setup.compute_gradient_variances(self.state, seed)
        # The last row may cover a part of an interval. Its values are kept, so that the next row
        # of a resumed run equals that of an uninterrupted run.
        if self.step % self.config.log_every == 0:
            self._unlogged = {}
        if self.directory is not None:
            self.directory.append_metrics(row)
            if self.config.tensorboard:
                _write_tensorboard(self.directory, row)
        return row

    def save_checkpoint(self) -> None:
        """Writes a checkpoint of the current state."""
        if self.directory is not None:
            progress: dict[str, Any] = {"seconds": self.seconds, "since_row": self._unlogged}
            if (stopping := self._early_stopping).patience:
                values = {"lowest": stopping.best_nll, "rows_since": stopping.rows_since_best}
                progress["early_stopping"] = values
            self.directory.update_config()
            checkpoint = checkpoints.Checkpoint(self.state, progress, stopping.best_state)
            checkpoints.save_checkpoint(self.directory.path, checkpoint)

    def compute_summary(self) -> dict[str, Any]:
        """Evaluates the final metrics, which can be slow, and returns the summary."""
        setup = self.setup
        header = {"dataset": setup.dataset.name, "steps": setup.steps, **self.config.length()}
        if self.divergence:
            return {"status": "diverged", **header, "diverged_at": self.divergence.step}
        rows = self.directory.read_metrics() if self.directory else []
        state, last_row = self.selected_state, rows[-1] if rows else {}
        if self.config.patience:
            header |= {"best_step": int(state.step), "last_step": self.step}
        summary = {
            "status": "finished",
            **header,
            **compute_final_metrics(setup, state.params, self.config.seed),
            **{n: x for n, x in last_row.items() if n.startswith(("train_objective", "variance_"))},
            "calls_of_f": setup.calls_of_f,
            **{f"calls_of_f_{name}": n for name, n in setup.tracked_calls_of_f.items()},
            "ms_per_step": 1000 * self.seconds / self.step,
            "train_seconds": self.seconds,
            "stderr_over": "examples",
        }
        warnings = [*setup.warnings, *find_training_warnings(summary, rows, setup.dataset.split)]
        return summary | {"cautions": warnings} if warnings else summary

    def to_finished_run(self, summary: dict[str, Any]) -> FinishedRun:
        """Returns the input to the report, with `summary` as its final metrics."""
        assert self.directory is not None
        return FinishedRun(
            self.config,
            self.setup.objective,
            self.selected_state,
            self.setup.dataset,
            self.setup.train,
            self.setup.evaluator.examples,
            self.directory.read_metrics(),
            summary,
            self.setup.statistics,
        )

    def _resume(self, directory: RunDirectory) -> None:
        """Restores the last checkpoint, and drops the rows that an uninterrupted run would lack."""
        if restored := checkpoints.restore_checkpoint(directory.path, self.state, quarantine=True):
            self.state, progress, best_state = restored
            self.seconds, self._unlogged = progress["seconds"], progress["since_row"]
            if patience := self.config.patience:
                nll, row_count = map(progress["early_stopping"].get, ("lowest", "rows_since"))
                self._early_stopping = EarlyStopping(patience, best_state, nll, row_count)
        rows = directory.read_metrics_checked(self.step, self.config.log_every)
        # A killed process leaves rows from after the checkpoint.
        rows = [row for row in rows if row["step"] <= self.step]
        # A shorter run leaves its last row, which may fall inside an interval.
        directory.write_metrics([row for row in rows if self.is_log_step(row["step"])])


def train_runs(runs: Sequence[Run], show_progress: bool = True) -> None:
    """Trains `runs`, which share a setup, to the last step. Runs at the same step are vmapped."""
    active_runs = sorted((run for run in runs if not run.has_ended), key=lambda run: run.step)
    for step, group in itertools.groupby(active_runs, lambda run: run.step):
        if step < runs[0].setup.steps:
            _train_group(list(group), show_progress)


def _train_group(runs: list[Run], show_progress: bool) -> None:
    setup, config = runs[0].setup, runs[0].config
    states, seeds = [run.state for run in runs], [run.config.seed for run in runs]
    blocks = setup.loop.iterate_blocks(states, seeds, setup.steps, config.log_every)
    progress, last_save = Progress(runs[0].step, setup.steps, show_progress), time.monotonic()
    with contextlib.closing(progress), signals.defer_signals():
        for block in blocks:
            progress.advance(block.stop - block.start)
            # Every host must stop, and copy its state, at the same step.
            signal = setup.devices.all_reduce_max(signals.get_received_signal())
            is_overdue = time.monotonic() - last_save >= config.checkpoint_seconds
            is_overdue = bool(setup.devices.all_reduce_max(int(is_overdue)))
            should_save = is_overdue or signal or block.stop == setup.steps
            for index, run in enumerate(runs):
                if run.has_ended:
                    continue
                run.record_block(block, index)
                if run.divergence or not (should_save or run.is_log_step(block.stop)):
                    continue
                run.state = block.get_state(index)
                if run.is_log_step(block.stop):
                    progress.show_metrics(run.log_metrics())
                if should_save or run.has_ended:
                    run.save_checkpoint()
                    last_save = time.monotonic()
            signals.raise_if_signaled(signal)
            if all(run.has_ended for run in runs):
                break
    setup.check_signals()


def _write_tensorboard(directory: RunDirectory, row: dict[str, Any]) -> None:
    from tensorboardX import SummaryWriter

    # purge_step hides what a killed run wrote past its last checkpoint.
    log_directory, step = str(directory.path / "tensorboard"), row["step"]
    with SummaryWriter(log_directory, purge_step=step, filename_suffix=f".{step:010}") as writer:
        for name, value in row.items():
            if isinstance(value, Estimate):
                writer.add_scalar(name, value.value, step)
