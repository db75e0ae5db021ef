"""Tracks the state with the lowest validation NLL, and decides when training stops."""

import dataclasses

import numpy as np

from mcvae.training.devices import Devices
from mcvae.training.step import TrainState


@dataclasses.dataclass
class EarlyStopping:
    """The early stopping state of one run.

    Attributes:
        patience: The number of rows of metrics without improvement that ends the run, or None.
        best_state: The state with the lowest validation NLL so far.
        best_nll: That NLL.
        rows_since_best: The number of rows logged since `best_state`.
    """

    patience: int | None
    best_state: TrainState | None = None
    best_nll: float | None = None
    rows_since_best: int = 0

    @property
    def should_stop(self) -> bool:
        return self.patience is not None and self.rows_since_best >= self.patience

    def update(self, state: TrainState, nll: float) -> None:
        nll = float(np.float32(nll))  # The precision of `synchronize_hosts`.
        if np.isfinite(nll) and (self.best_nll is None or nll < self.best_nll):
            self.best_state, self.best_nll, self.rows_since_best = state, nll, 0
        else:
            self.rows_since_best += 1

    def synchronize_hosts(self, devices: Devices, state: TrainState) -> None:
        """Copies the values that the first host restored. `state` provides the shapes."""
        nll = np.float32(np.inf if self.best_nll is None else self.best_nll)
        values = self.best_state or state, nll, np.int32(self.rows_since_best)
        state, nll, row_count = devices.broadcast_from_first_host(values)
        if np.isfinite(nll):
            self.best_state, self.best_nll, self.rows_since_best = state, float(nll), int(row_count)
