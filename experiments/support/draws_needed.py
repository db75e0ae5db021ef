"""Finds a number of draws that meets an error tolerance, by testing it on new draws."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from mcvae.runs import Section

ESTIMATES_PER_TRIAL = 2048

_LEVEL = 0.95
_GROWTH_FACTOR = 1.25
_MAX_TRIALS = 8


class Trial(NamedTuple):
    """Of `estimates` new estimates from `size` draws each, `within` met the tolerance."""

    size: int
    within: int
    estimates: int

    @property
    def is_sufficient(self) -> bool:
        """Whether the fraction exceeds the level by two standard errors, for multiple testing."""
        stderr = math.sqrt(_LEVEL * (1 - _LEVEL) / self.estimates)
        return self.within / self.estimates >= _LEVEL + 2 * stderr


def run_trials(
    meets_tolerance: Callable[[int], np.ndarray], size: int, max_size: int, multiple: int | None
) -> list[Trial]:
    """Tests increasing numbers of draws until one is sufficient.

    Args:
        meets_tolerance: Maps a number of draws to whether each of many new estimates met it.
        size: The number that the measured variance predicts. The first trial is just above it.
        max_size: The largest number to test.
        multiple: The sampler is most accurate at multiples of this, or if None at powers of two.

    Returns:
        The trials, of which only the last may be sufficient. There are none if `size >= max_size`.
    """
    trials: list[Trial] = []
    while size < max_size and len(trials) < _MAX_TRIALS:
        size = min(_increase_size(size, multiple), max_size)
        successes = meets_tolerance(size)
        trials.append(Trial(size, int(successes.sum()), successes.size))
        if trials[-1].is_sufficient:
            break
    return trials


def _increase_size(size: int, multiple: int | None) -> int:
    """Returns 25% more than `size`, or a nearby number at which the sampler is more accurate."""
    larger = math.ceil(_GROWTH_FACTOR * size)
    if multiple is None:
        return 2 ** size.bit_length()
    return larger if larger < multiple else max(larger // multiple, size // multiple + 1) * multiple


def format_recommendation(required_sizes: Mapping[str, int | None], max_size: int) -> str:
    """Returns the end of a sentence that states `required_sizes`, which are by sampler."""
    sizes = {name: size for name, size in required_sizes.items() if size is not None}
    if not sizes:
        return f"takes more draws than were tried (--draws allows up to {max_size:,})"
    best = min(sizes, key=sizes.__getitem__)
    if "iid" not in sizes:
        return f"{sizes[best]:,} draws with {best} were enough (no trial of independent draws was)"
    alternative = "" if best == "iid" else f", or {sizes[best]:,} with {best}"
    return f"{sizes['iid']:,} independent draws were enough{alternative}"


def build_section(trials_by_sampler: Mapping[str, list[Trial]]) -> Section:
    rows = [["sampler", "K", "estimates within the tolerance", "sufficient"]]
    for name, trials in trials_by_sampler.items():
        for trial in trials:
            size, within, estimates = trial
            fraction = f"{within:,} of {estimates:,} ({within / estimates:.1%})"
            rows.append([name, f"{size:,}", fraction, "yes" if trial.is_sufficient else "no"])
        if not trials:
            rows.append([name, "above --draws", "not tested", "no"])
    text = (
        "Each K was tested on new draws, starting just above the one that the variances predict. "
        "It is sufficient if the fraction within the tolerance is two standard errors above 95%."
    )
    return Section("tried", "Tested numbers of draws", text, table=rows)
