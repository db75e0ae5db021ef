"""The train step, the loop, and evaluation, for any `Model` and objective."""

import importlib
from typing import Any

from mcvae import objectives
from mcvae.training.evaluation import Evaluator, ImportanceSampling
from mcvae.training.fitting import Fitted, fit
from mcvae.training.loop import Diverged
from mcvae.training.optimizers import adam, muon
from mcvae.training.step import TrainState, init_state, make_train_step

__all__ = [
    "Diverged",
    "Evaluator",
    "Fitted",
    "ImportanceSampling",
    "TrainState",
    "adam",
    "fit",
    "init_state",
    "make_train_step",
    "muon",
]

# Aliases from earlier releases. `mcvae.runs` imports this package, so its names load on demand.
Objective, Variables = objectives.ELBO, objectives.Variables


def __getattr__(name: str) -> Any:
    if name not in ("DataConfig", "SavedRun", "TrainConfig", "load_run", "open_run", "train"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("mcvae.runs"), name)
