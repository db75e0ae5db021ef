"""Reconstructions, samples and latents of a trained model, if it has the optional methods."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcvae.data.batches import count_examples, get_features, take_examples
from mcvae.distributions import Normal
from mcvae.models.optional_methods import OptionalMethods, get_optional_method
from mcvae.runs import FinishedRun, Section
from mcvae.training.evaluation import get_centers

from . import latents, plots

_ROW_LENGTH = 12
_MAX_TRAVERSALS = 5
_MAX_CLASSES = 10


def reconstruct_examples(run: FinishedRun, params: Any, z: Any, x: Any) -> Any:
    """Returns the decoder's mean at `z`, given the labels of `x` if the model is conditional."""
    label = (x["label"],) if run.config.conditional else ()
    return run.model.reconstruct(params, z, *label)  # type: ignore[attr-defined]


def normalize_pixels(run: FinishedRun, x: Any) -> np.ndarray:
    """Rescales `x` so that the range of the held-out images lies within [0, 1]."""
    held_out = get_features(run.held_out)
    low, high = min(np.nanmin(held_out), 0), max(np.nanmax(held_out), 1)
    return (np.asarray(x) - low) / (high - low)


def build_example_sections(run: FinishedRun) -> list[Section]:
    """Returns sections with reconstructions and prior samples, as images or as tables."""
    model, shape = run.model, run.dataset.train.shape[1:]
    if get_optional_method(model, OptionalMethods.reconstruct) is None:
        return []
    x = take_examples(
        run.held_out, np.linspace(0, count_examples(run.held_out) - 1, _ROW_LENGTH).astype(int)
    )
    sample_prior = get_optional_method(model, OptionalMethods.sample_prior)
    row_count = min(len(run.dataset.classes), _MAX_CLASSES) if run.config.conditional else 3

    def decode(params: Any, x: Any) -> Any:
        posterior_key, prior_key = jax.random.split(jax.random.key(run.config.seed))
        z = model.posterior(params, x).sample(posterior_key)
        reconstructions = reconstruct_examples(run, params, z, x)
        if sample_prior is None:
            return reconstructions, np.zeros((0, *shape))
        z = sample_prior(params, prior_key, row_count * _ROW_LENGTH)
        labels = np.arange(row_count).repeat(_ROW_LENGTH)
        return reconstructions, reconstruct_examples(run, params, z, {"label": labels})

    outputs = jax.device_get(jax.jit(decode)(run.params, x))
    arrays = (np.reshape(array, (-1, *shape)) for array in (get_features(x), *outputs))
    return (_plot_images if plots.is_image(shape) else _tabulate_features)(run, *arrays)


def _plot_images(run: FinishedRun, x: Any, reconstructions: Any, samples: Any) -> list[Section]:
    chart, (ax,) = plots.create_panels(height=1.6)
    plots.show_images(ax, normalize_pixels(run, [x, reconstructions]), ["held out", "decoded"])
    text = "Held-out images, and the decoder's mean at one draw from each posterior."
    sections = [Section("reconstructions", "Reconstructions", text, chart)]
    if row_count := len(samples) // _ROW_LENGTH:
        classes = run.dataset.classes[:row_count] if run.config.conditional else ()
        chart, (ax,) = plots.create_panels(height=0.8 * row_count)
        rows = normalize_pixels(run, samples).reshape(row_count, *x.shape)
        plots.show_images(ax, rows, [plots.escape_math(name) for name in classes])
        text = "The decoder's mean at draws from the prior."
        text += " Each row has one label." if classes else ""
        sections.append(Section("samples", "Samples", text, chart))
    return sections


def _tabulate_features(
    run: FinishedRun, x: Any, reconstructions: Any, samples: Any
) -> list[Section]:
    count = min(8, x[0].size)
    names = run.dataset.columns[:count] or [str(index + 1) for index in range(count)]

    def format_row(example: Any) -> list[str]:
        values = (example * run.statistics.scale + run.statistics.shift).ravel()[:count]
        return ["missing" if np.isnan(value) else f"{value:.4g}" for value in values]

    table = [["", *names]]
    for example, mean in zip(x[::2], reconstructions[::2], strict=True):
        table += [["held out", *format_row(example)], ["decoded", *format_row(mean)]]
    prefix = f"The first {count} features, in their original units: "
    text = prefix + "held-out rows, and the decoder's mean at one draw from each posterior."
    sections = [Section("reconstructions", "Reconstructions", text, table=table)]
    if len(samples):
        text = prefix + "the decoder's mean at draws from the prior."
        table = [list(names), *map(format_row, samples[:6])]
        sections.append(Section("samples", "Samples", text, table=table))
    return sections


def build_latent_sections(run: FinishedRun) -> list[Section]:
    """Returns sections with held-out posterior means and, for images, decoded latent paths."""
    model, shape = run.model, run.dataset.train.shape[1:]
    indices = latents.select_indices(count_examples(run.held_out))
    reconstruct = get_optional_method(model, OptionalMethods.reconstruct)

    def compute_means_and_images(params: Any, x: Any) -> Any:
        q = model.posterior(params, x)
        means = [center.reshape(len(center), -1) for center in get_centers(q)]
        if not (isinstance(q, Normal) and plots.is_image(shape) and reconstruct):
            return means, None
        paths = _compute_latent_paths(q.loc)
        repeated_x = take_examples(x, np.zeros(len(paths) * _ROW_LENGTH, int))
        images = reconstruct_examples(run, params, paths.reshape(-1, paths.shape[-1]), repeated_x)
        return means, images.reshape(len(paths), _ROW_LENGTH, *shape)

    x = take_examples(run.held_out, indices)
    means, images = jax.device_get(jax.jit(compute_means_and_images)(run.params, x))
    if not means:
        return []
    labels = None if run.dataset.test_labels is None else run.dataset.test_labels[indices]
    sections = [latents.build_section(np.hstack(means), labels, run.dataset.classes)]
    if images is not None:
        chart, (ax,) = plots.create_panels(height=0.75 * len(images))
        names = ["interpolation", *(f"latent {n}" for n in range(1, len(images)))]
        plots.show_images(ax, normalize_pixels(run, images), names)
        text = (
            "The first row decodes a straight line from one held-out image's latents to another's. "
            "Each further row varies one latent of the first image over the range that the "
            "held-out images cover, in order of decreasing variance."
        )
        sections.append(Section("traversals", "Interpolation and traversals", text, chart))
    return sections


def _compute_latent_paths(means: jax.Array) -> jax.Array:
    """Returns a line between two rows of `means`, and one along each high-variance latent."""
    fractions = jnp.linspace(0, 1, _ROW_LENGTH)[:, None]
    start, low, high = means[:1], means.min(0, keepdims=True), means.max(0, keepdims=True)
    indices = jnp.argsort(-means.var(0))[:_MAX_TRAVERSALS]
    mask = jax.nn.one_hot(indices, means.shape[1], dtype=bool)[:, None]
    line = start + fractions * (means[len(means) // 2][None] - start)
    traversals = jnp.where(mask, (low + fractions * (high - low))[None], start[None])
    return jnp.concatenate([line[None], traversals])
