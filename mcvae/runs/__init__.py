"""Training runs: their configs, run directories, checkpoints and lifecycle."""

from mcvae._core.settings import Settings, setting, with_defaults
from mcvae.runs.config.data import DataConfig
from mcvae.runs.config.training import TrainConfig
from mcvae.runs.experiment import FinishedRun, Report, Section, Study, Training
from mcvae.runs.lifecycle import train
from mcvae.runs.saved import SavedRun, load_run, open_run

__all__ = [
    "DataConfig",
    "FinishedRun",
    "Report",
    "SavedRun",
    "Section",
    "Settings",
    "Study",
    "TrainConfig",
    "Training",
    "load_run",
    "open_run",
    "setting",
    "train",
    "with_defaults",
]
