"""Imputes 20% of each table's cells, with four peers: python -m benchmarks.imputation.

A numeric error is in standard deviations of its column. A wrong class is weighted so that imputing
the mode has a mean squared error of 1, as imputing the mean does. The metric is the RMS error.
"""

import sys
import warnings

import numpy as np

import mcvae
from benchmarks.imputers import PEERS, get_categorical_columns
from benchmarks.real_tables import HELD_OUT, TUNING, load_table

MASK_COUNT = 3


def draw_mask(truth, seed):
    return np.random.default_rng(seed).random(truth.shape) < 0.2


def compute_error(truth, imputed, mask):
    total, categorical = 0.0, get_categorical_columns(truth)
    for name, is_missing in zip(truth, mask.T, strict=True):
        expected, actual = truth[name][is_missing], imputed[name][is_missing]
        if name in categorical:
            mode_error = 1 - truth[name].value_counts(normalize=True).max()
            total += (expected != actual).sum() / mode_error
        else:
            total += np.square((expected - actual) / truth[name].std()).sum()
    return np.sqrt(total / mask.sum())


def evaluate_peer(name, truth, seed):
    mask = draw_mask(truth, seed)
    return compute_error(truth, PEERS[name](truth.mask(mask)), mask)


def evaluate_mcvae(truth, seed, **settings):
    """Returns the error, and the fraction of missing numeric cells inside their 90% intervals."""
    mask = draw_mask(truth, seed)
    model = mcvae.Autoencoder(**settings).fit(masked := truth.mask(mask))
    is_numeric = ~truth.columns.isin(get_categorical_columns(truth))
    expected, low, high = (x.loc[:, is_numeric] for x in (truth, *model.impute_interval(masked)))
    is_covered = ((low <= expected) & (expected <= high)).to_numpy()
    return compute_error(truth, model.impute(masked), mask), is_covered[mask[:, is_numeric]].mean()


def evaluate_methods(truth, seed):
    return [*(evaluate_peer(peer, truth, seed) for peer in PEERS), *evaluate_mcvae(truth, seed)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"| Table | {' | '.join(PEERS)} | mcvae | mcvae ÷ extra trees | Coverage |")
    results = []
    for name, source in (TUNING if "--tuning" in sys.argv else HELD_OUT).items():
        truth = load_table(source)
        by_mask = np.array([evaluate_methods(truth, seed) for seed in range(MASK_COUNT)])
        results.append(by_mask)
        *errors, coverage = by_mask.mean(0)
        ratio = mcvae.figure(mcvae.average(by_mask[:, -2] / by_mask[:, -3]), 1)
        cells = f"{name}, {len(truth):,} x {truth.shape[1]}", *(f"{x:.3f}" for x in errors), ratio
        print(f"| {' | '.join(cells)} | {coverage:.0%} |", flush=True)
    by_table = np.mean(results, 1)
    ratio = mcvae.figure(mcvae.average(by_table[:, -2] / by_table[:, -3]), 1)
    print(f"| Mean | {' | '.join(f'{x:.3f}' for x in by_table.mean(0)[:-1])} | {ratio} | |")
