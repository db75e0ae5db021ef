"""Warnings about overfitting and posterior collapse."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_COLLAPSE_KL_THRESHOLD = 0.05


def find_training_warnings(
    summary: Mapping[str, Any], rows: Sequence[Mapping[str, Any]], split: str
) -> Iterator[str]:
    """Yields the warnings for a run with final metrics `summary` and logged `rows` on `split`."""
    sign, name = 1, f"{split}_elbo"
    advice = "Set validation_fraction and patience to keep the best model"
    if "best_step" in summary:
        sign, name, advice = -1, "validation_nll", "That step's model is the one kept"
    if rows := [row for row in rows if row.get(name, {}).get("value") is not None]:
        best_row, last_row = max(rows, key=lambda row: sign * row[name]["value"]), rows[-1]
        gap = sign * (best_row[name]["value"] - last_row[name]["value"])
        # Both estimates use the same examples, so this overstates the error of their difference.
        if gap > (best_row[name]["stderr"] or math.inf):
            yield (
                f"The model overfitted: on the {split} examples it was best at step "
                f"{best_row['step']:,}, and {gap:.3g} nats worse by step {last_row['step']:,}. "
                f"{advice}."
            )
    if summary.get("active_units") == 0 or summary[f"{split}_kl"].value < _COLLAPSE_KL_THRESHOLD:
        yield (
            "The posterior has collapsed: the latents carry almost no information about an "
            "example, so the model treats its features as independent."
        )
