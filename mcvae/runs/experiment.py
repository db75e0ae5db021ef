"""The two kinds of experiment, `Study` and `Training`, and their reports."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mcvae._core.settings import Settings
from mcvae.data import Batch, Dataset, DataStatistics
from mcvae.models import Model, Params
from mcvae.objectives import ObjectiveFunction
from mcvae.runs.config.training import TrainConfig
from mcvae.training.step import TrainState

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Section:
    """One part of a report.

    Attributes:
        name: The figure's file name, without ".png".
        heading, text: Plain text.
        figure: A matplotlib figure.
        table: Rows, of which the first is the header.
        markup: HTML, as a `markupsafe.Markup`.
    """

    name: str
    heading: str
    text: str
    figure: "Figure | None" = None
    table: Sequence[Sequence[object]] | None = None
    markup: str | None = None


@dataclasses.dataclass(frozen=True)
class Report:
    """The content of report.html.

    Attributes:
        title: The page's heading.
        answer: The first sentence, which the command also prints.
        sections: The body of the page.
        summary: Numbers and estimates for summary.json, and so for a sweep's tables.
    """

    title: str
    answer: str
    sections: Sequence[Section] = ()
    summary: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FinishedRun:
    """The input to the report of a `Training` experiment.

    Attributes:
        config: The run's settings.
        objective: Its objective.
        state: Its last state or, with `patience`, the best on validation data.
        dataset: Its data.
        train: The training examples, as stored.
        held_out: The held-out examples, as the model observes them.
        metrics: The rows of metrics.jsonl.
        summary: The final metrics.
        statistics: The statistics of its data, with the scaling that the model uses.
    """

    config: TrainConfig
    objective: ObjectiveFunction
    state: TrainState
    dataset: Dataset
    train: Batch
    held_out: Batch
    metrics: list[dict[str, Any]]
    summary: dict[str, Any]
    statistics: DataStatistics

    @property
    def model(self) -> Model:
        """The trained model."""
        return self.objective.model

    @property
    def params(self) -> Params:
        """The trained parameters."""
        return self.state.params


@dataclasses.dataclass(frozen=True)
class Study:
    """An experiment that computes its result in a single call.

    Attributes:
        description: A line for `--help`.
        config: Its settings, which become its flags.
        run: (config, the run directory) -> its report.
        check: Raises `mcvae.UsageError` for a bad config, before any run of a sweep starts.
        inputs: config -> a checksum of each input that it loads, by name. A cached result is
            reused only while these are unchanged. Its code, the files that this code opens, and
            any file that a setting names are tracked automatically.
    """

    description: str
    config: type[Settings]
    run: Callable[[Any, Path], Report]
    check: Callable[[Any], object] = lambda config: None
    inputs: Callable[[Any], Mapping[str, str]] = lambda config: {}


@dataclasses.dataclass(frozen=True)
class Training:
    """An experiment that trains the model of its config.

    Attributes:
        description: A line for `--help`.
        config: Its settings, which become its flags.
        report: (the finished run, the standard report) -> the report to write.
    """

    description: str
    config: type[TrainConfig] = TrainConfig
    report: Callable[[FinishedRun, Report], Report] = lambda run, report: report
