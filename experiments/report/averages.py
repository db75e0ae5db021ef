"""A report section on four averages that are easily confused."""

from typing import Any

import jax
import numpy as np

from mcvae.models.optional_methods import OptionalMethods, get_optional_method
from mcvae.runs import Section
from mcvae.runs.setup import TrainingSetup

from . import plots

_SAMPLE_COUNT = 500


def build_sections(setup: TrainingSetup, params: Any, data: Any, metrics: Any) -> list[Section]:
    """Returns the section if `data` is an unlabeled array that the model can reconstruct."""
    model = setup.model
    squared_error = get_optional_method(model, OptionalMethods.squared_error)
    reconstruct = get_optional_method(model, OptionalMethods.reconstruct)
    if not (squared_error and reconstruct and isinstance(data, jax.Array)) or setup.with_labels:
        return []

    def compute_errors(params: Any, x: Any) -> Any:
        z = model.posterior(params, x[:1]).sample(jax.random.key(0), _SAMPLE_COUNT)
        mean = reconstruct(params, jax.tree.map(lambda z: z[0], z))
        draw_errors = jax.vmap(lambda z: squared_error(params, x[:1], z))(z)[:, 0]
        z = model.posterior(params, x).sample(jax.random.key(1), 16)
        image_errors = jax.vmap(lambda z: squared_error(params, x, z))(z).mean(0)
        return (x[:1].ravel() - mean.ravel()) ** 2, draw_errors, image_errors

    errors = jax.device_get(jax.jit(compute_errors)(params, data[:_SAMPLE_COUNT]))
    titles = ("pixels\none image, one draw", "latent draws\none image", "images\n16 draws each")
    chart, axes = plots.create_panels(4, 2.9)
    for ax, values, title in zip(axes, errors, titles, strict=False):
        ax.hist(values[np.isfinite(values)], 25, log=ax is axes[0])
        ax.axvline(np.nanmean(values), color="black")
        ax.set(xlabel="squared error")
        ax.set_title(f"over {title}", fontsize=10)
    axes[0].set(ylabel="count")
    plots.plot_metric(axes[3], metrics, f"{setup.dataset.split}_mse")
    axes[3].set(ylabel="held-out squared error")
    axes[3].set_title("over training steps\nthe model changes", fontsize=10)
    for ax in axes:
        ax.locator_params(axis="x", nbins=3)
    text = (
        "The mean over pixels defines the loss, and has no error. The mean over draws estimates "
        "one image's expected loss, and a larger K reduces its error. The mean over images "
        "estimates the data set's, and a larger B reduces its error. A mean over steps mixes "
        "different models, and estimates none of them."
    )
    return [Section("averages", "Four averages", text, chart)]
