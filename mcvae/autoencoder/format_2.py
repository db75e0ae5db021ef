"""The scoring rules of runs written in format 2 or earlier, whose scores must not change."""

import itertools

import numpy as np
from jax import Array

from mcvae.autoencoder.posterior import Posterior, make_batch_key
from mcvae.autoencoder.rows import Rows
from mcvae.data import Batch
from mcvae.data.folds import hash_rows
from mcvae.models import Params
from mcvae.runs import SavedRun
from mcvae.runs.storage.migrations import assign_index_folds


def build_posterior(run: SavedRun) -> Posterior:
    """Returns the posterior of `run`, with the scoring rules of its format."""
    return Posterior(run) if run.statistics.format_version >= 3 else Format2Posterior(run)


class Format2Posterior(Posterior):
    """Looks up folds by row checksum, uses one key per batch, and has no term for missing cells."""

    _counts_missing = False

    def hash_rows(self, rows: Rows) -> np.ndarray:
        """Returns the hash of each of the `rows`, with its pixels on the scale that they have."""
        return hash_rows(rows.x, self.run.statistics.fold_seed)

    def _assign_folds(self, hashes: np.ndarray) -> np.ndarray:
        folds, statistics = super()._assign_folds(hashes), self.run.statistics
        if not statistics.row_checksums or len(self._params) == 1:
            return folds
        train_folds = assign_index_folds(statistics.num_examples, len(self._params))
        by_hash = dict(itertools.zip_longest(statistics.row_checksums, train_folds, fillvalue=0))
        return np.array(list(map(by_hash.get, hashes, folds)))

    def _get_max_scored_rows(self, folds: np.ndarray) -> int:
        return int(np.bincount(folds).max())

    def _make_score_keys(self, seed: int, hashes: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return make_batch_key(seed, indices)

    def _map_log_weights(self, count: int, params: Params, keys: Array, batch: Batch) -> Array:
        return self._draw_log_weights(count, params, keys, batch)
