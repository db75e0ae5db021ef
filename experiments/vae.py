"""A VAE with Gaussian latents, trained with the pathwise estimator."""

import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np

import mcvae
from mcvae import figure
from mcvae.data.batches import get_features, take_examples
from mcvae.models import VAE
from mcvae.models.optional_methods import OptionalMethods, get_optional_method
from mcvae.runs import FinishedRun, Report, Section, TrainConfig, Training, with_defaults

from .report import examples, plots

_DRAW_COUNT = 5


@with_defaults()
class Config(TrainConfig):
    default_samples = _DRAW_COUNT
    # With these defaults, samples look like digits within a minute.
    defaults_for_digits: ClassVar = dict(hidden=(256, 256), noise_scale=0.5, learning_rate=2e-3)


def extend_report(run: FinishedRun, report: Report) -> Report:
    title = f"A VAE on {run.config.dataset}" if isinstance(run.model, VAE) else report.title
    sections = [*report.sections[:2], *_build_draws_sections(run), *report.sections[2:]]
    return dataclasses.replace(report, title=title, sections=sections)


def _build_draws_sections(run: FinishedRun) -> list[Section]:
    """Returns a section with several reconstructions of one image, if the model supports it."""
    model, shape = run.model, run.dataset.train.shape[1:]
    squared_error = get_optional_method(model, OptionalMethods.squared_error)
    reconstruct = get_optional_method(model, OptionalMethods.reconstruct)
    if squared_error is None or reconstruct is None or not plots.is_image(shape):
        return []

    def decode_draws(params: Any, x: Any) -> Any:
        z = model.posterior(params, x).sample(jax.random.key(run.config.seed), _DRAW_COUNT)
        images = jax.vmap(lambda z: examples.reconstruct_examples(run, params, z, x))(z)
        return images, jax.vmap(lambda z: squared_error(params, x, z)[0])(z)

    x = take_examples(run.held_out, slice(1))
    images, losses = jax.device_get(jax.jit(decode_draws)(run.params, x))
    chart, (ax,) = plots.create_panels(height=3.5)
    captions = [f"draw {k}\n$R_{k}$ = {loss:.4f}" for k, loss in enumerate(losses, 1)]
    images = np.concatenate([np.reshape(get_features(x), (1, *shape)), images.reshape(-1, *shape)])
    rows = _stack_with_differences(examples.normalize_pixels(run, images))
    plots.show_images(ax, rows, captions=["the image", *captions])
    ax.xaxis.set_ticks_position("top")
    text = (
        "Each draw of z decodes to a different image, and R is its mean squared error over pixels. "
        "The lower row magnifies the differences from their mean: red is brighter, blue darker. "
        f"The mean of the five, {figure(mcvae.average(losses))} (standard error over draws), "
        "estimates this image's expected reconstruction loss. Training uses the log likelihood "
        "summed over pixels, since a pixel mean combined with a summed KL collapses the posterior."
    )
    return [Section("one_image", "One image, five draws", text, chart)]


def _stack_with_differences(pixels: np.ndarray) -> np.ndarray:
    """Returns two RGB rows: `pixels` (an image and its draws), and each draw minus their mean."""
    from matplotlib import colormaps

    differences = (pixels[1:] - pixels[1:].mean(0)).mean(-1)
    colors = colormaps["bwr"](0.5 + differences / (2 * np.abs(differences).max() or 1))[..., :3]
    lower_row = np.concatenate([np.ones_like(colors[:1]), colors])
    return np.stack(np.broadcast_arrays(pixels, lower_row))


_DESCRIPTION = "Train a VAE with Gaussian latents and pathwise gradients."
EXPERIMENT = Training(_DESCRIPTION, Config, extend_report)
