"""A scatter plot of a latent space."""

from collections.abc import Sequence

import numpy as np

from mcvae.runs import Section

from . import plots

_MAX_POINTS = 2000
_MAX_CLASSES = 20


def select_indices(example_count: int) -> np.ndarray:
    """Returns the evenly spaced indices of the examples to plot."""
    return np.linspace(0, example_count - 1, min(example_count, _MAX_POINTS)).astype(int)


def build_section(means: np.ndarray, labels: np.ndarray | None, classes: Sequence[str]) -> Section:
    """Plots the posterior `means` along two principal components, colored by `labels`."""
    indices = select_indices(len(means))
    centered_means = np.nan_to_num(means[indices] - means[indices].mean(0))
    left_vectors, singular_values, _ = np.linalg.svd(centered_means, full_matrices=False)
    points = np.pad(left_vectors * singular_values, ((0, 0), (0, 1)))[:, :2]
    chart, (ax,) = plots.create_panels(height=4.2, width=6.5)
    style = {"s": 9, "linewidths": 0}
    if labels is None or len(classes) > _MAX_CLASSES:
        ax.scatter(*points.T, **style)
    else:
        colors, handles, names = ("#bbbbbb", *plots.get_colors(len(classes))), [], []
        for label, (name, color) in enumerate(zip(("no label", *classes), colors, strict=True), -1):
            if (mask := labels[indices] == label).any():
                handles.append(ax.scatter(*points[mask].T, color=color, **style))
                names.append(plots.escape_math(name))
        chart.legend(handles, names, loc="outside right center", frameon=False, markerscale=2)
    ax.set(xlabel="first principal component", ylabel="second principal component")
    variances = np.square(singular_values)
    text = (
        f"The posterior means of {len(indices):,} examples, in the plane that explains "
        f"{variances[:2].sum() / max(variances.sum(), 1e-30):.0%} of their variance."
    )
    return Section("latents", "The latent space", text, chart)
