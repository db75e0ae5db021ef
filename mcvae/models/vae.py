"""A `Model` composed of an encoder, a decoder, a likelihood and a prior."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mcvae._core.errors import UsageError
from mcvae._core.numerics import Shape, as_float
from mcvae.data import Dataset, DataStatistics
from mcvae.data.batches import Batch, get_features, get_labels, make_batch
from mcvae.data.dataset import build_unsplit_dataset
from mcvae.data.moments import is_far_from_zero
from mcvae.data.tables.columns import Column, get_feature_columns
from mcvae.distributions import Chain, Distribution, Flow, Normal
from mcvae.models import algebra
from mcvae.models.dense import flatten_batch
from mcvae.models.likelihoods import BernoulliLikelihood, Likelihood
from mcvae.models.module_calls import call_module, has_parameter, init_module
from mcvae.models.preprocessing import FeatureUnits, check_dataset, handle_outliers
from mcvae.models.priors import StandardPrior
from mcvae.models.protocol import Latents, Params, check_posterior, log_joint


@dataclasses.dataclass(frozen=True, eq=False)
class VAE:
    """A variational autoencoder of Linen modules.

    Every method takes a batch. `params` is the result of `init`, `x` that of `observe`, and `z` is
    a draw of `posterior`. Passing an optional `key` enables dropout.

    Attributes:
        encoder: Maps a batch to an mcvae distribution.
        decoder: Maps a batch of draws to the likelihood's outputs for each feature.
        data_shape: The shape of one example.
        likelihood: Gives the log likelihood of an example under those outputs.
        upper_layers: For each further layer of latents, (up, down): modules that map a draw to
            the posterior over the layer above, and a draw of that to the prior over this one.
        missing: Whether NaN marks missing features. They are 0 in the encoder's input, and the
            likelihood omits them.
        prior: Gives the prior of the top layer.
        num_labels: If above 0, the model is of x given its label. A batch is then {"x": examples,
            "label": class indices}, and the encoder and decoder get a one-hot `label`.
        data_mean: The encoder's mean input, which is subtracted from a learned baseline's.
        scaling: (shift, scale), with which `observe` returns (stored - shift) / scale.
    """

    encoder: nn.Module
    decoder: nn.Module
    data_shape: Shape
    likelihood: Likelihood = dataclasses.field(default_factory=BernoulliLikelihood)
    upper_layers: tuple[tuple[nn.Module, nn.Module], ...] = ()
    missing: bool = False
    prior: nn.Module = dataclasses.field(default_factory=StandardPrior)
    num_labels: int = 0
    data_mean: ArrayLike = 0.0
    scaling: tuple[np.ndarray, np.ndarray] | None = None

    def __post_init__(self) -> None:
        for module in (self.encoder, self.decoder) if self.num_labels else ():
            if not has_parameter(module, "label"):
                raise UsageError(
                    f"a conditional model needs a parameter named label in {type(module).__name__}"
                )

    def __repr__(self) -> str:
        parts = ", ".join(type(module).__name__ for module in self._modules)
        return f"{type(self).__name__}({parts}, data_shape={tuple(self.data_shape)})"

    def init(self, key: Array) -> Params:
        """Returns initial parameters, in groups: "encoder", "decoder", "prior" and so on."""
        params: Params = {}

        def add_module(name: str, module: nn.Module, *inputs: Any, **kwargs: Any) -> Any:
            module_key = jax.random.fold_in(key, len(params))
            output, params[name] = init_module(module, module_key, *inputs, **kwargs)
            return output

        x, label = jnp.zeros((2, *self.data_shape)), self._make_zero_label(2)
        q = add_module("encoder", self.encoder, self._get_encoder_input(x), label=label)
        check_posterior("the encoder", q, 2)
        outputs = add_module("decoder", self.decoder, _make_placeholder(q), label=label)
        outputs = as_float(self.likelihood.reshape_outputs(outputs, self.data_shape))
        add_module("likelihood", self.likelihood, outputs, flatten_batch(x))
        for level, (up, down) in enumerate(self.upper_layers, 2):
            q = add_module(f"encoder_{level}", up, _make_placeholder(q))
            add_module(f"decoder_{level}", down, _make_placeholder(q))
        add_module("prior", self.prior, q, encode=functools.partial(self._encode_top_layer, params))
        return params

    def observe(self, key: Array, batch: Batch) -> Batch:
        """Returns x: `batch` scaled, with pixels in [0, 1], after the likelihood's `observe`."""
        x = get_features(batch)
        x = x if isinstance(x, Array) else np.asarray(x)
        if self.scaling is not None:
            shift, scale = (np.asarray(value, np.float64) for value in self.scaling)
            x = (x.reshape(len(x), -1) - shift.reshape(1, -1)) / scale.reshape(1, -1)
        elif self._is_pixel_dtype(x.dtype):
            x = x * jnp.float32(1 / 255)
        x = self.likelihood.observe(key, flatten_batch(as_float(x)))
        return make_batch(x.reshape(len(x), *self.data_shape), self.label_of(batch))

    def in_own_units(self, x: ArrayLike) -> np.ndarray:
        """Converts `x` from the model's units, as `reconstruct` returns, to those of the data."""
        shift, scale = self.scaling or (0.0, 1.0)
        return np.asarray(x, np.float64) * scale + shift

    def posterior(self, params: Params, x: Batch, key: Array | None = None) -> Distribution:
        """Returns q(z | x), which is a Chain if there are upper layers."""
        label, inputs = self._encode_label(self.label_of(x)), self._get_encoder_input(x)
        q = call_module(self.encoder, params["encoder"], inputs, key, label=label)
        links = self._get_links(params)
        return Chain(q, *links) if links else q

    def log_prior(self, params: Params, x: Batch, z: Latents) -> Array:
        """Returns log p(z), one number per example."""
        if not self.upper_layers:
            return self._get_top_prior(params).log_prob(z)
        terms = [self.log_prior_term(params, x, z[:end]) for end in range(2, len(z) + 1)]
        return sum(terms[1:], terms[0])

    def log_likelihood(
        self, params: Params, x: Batch, z: Latents, key: Array | None = None
    ) -> Array:
        """Returns log p(x | z), one number per example."""
        outputs = self.decode(params, z, self.label_of(x), key)
        method = "sum_observed" if self.missing else "total"
        return self.apply_likelihood(params, method, outputs, _flatten_features(x))

    def log_joint(self, params: Params, x: Batch, z: Latents) -> Array:
        """Returns log p(x, z). To change it, override `log_prior` or `log_likelihood`."""
        return log_joint(self, params, x, z)

    def prior_distribution(self, params: Params, x: Batch) -> Distribution | None:
        """Returns p(z) for one example, or None if there are upper layers."""
        return None if self.upper_layers else self._get_top_prior(params)

    def log_prior_term(self, params: Params, x: Batch, layers: tuple[Latents, ...]) -> Array:
        """Returns the term of log p(z) that is added by the last of two or more lower `layers`."""
        term = self._get_layer_prior(params, len(layers), layers[-1]).log_prob(layers[-2])
        if len(layers) > len(self.upper_layers):
            term += self._get_top_prior(params).log_prob(layers[-1])
        return term

    def decode(
        self, params: Params, z: Latents, label: Array | None = None, key: Array | None = None
    ) -> Array:
        """Returns the decoder's outputs for `z`, given class indices `label` if conditional."""
        bottom, label = z[0] if self.upper_layers else z, self._encode_label(label)
        outputs = call_module(self.decoder, params["decoder"], bottom, key, label=label)
        return as_float(self.likelihood.reshape_outputs(outputs, self.data_shape))

    def feature_log_likelihoods(self, params: Params, x: Batch, outputs: Array) -> Array:
        """Returns each feature's log likelihood under the `outputs` of `decode`; 0 if missing."""
        features = jnp.nan_to_num(_flatten_features(x)) if self.missing else _flatten_features(x)
        return self._mask_missing(x, self.apply_likelihood(params, None, outputs, features))

    def reconstruct(self, params: Params, z: Latents, label: Array | None = None) -> Array:
        """Returns E[x | z], shaped like the data. A conditional model needs `label`."""
        mean = self.apply_likelihood(params, "mean", self.decode(params, z, label))
        return mean.reshape(-1, *self.data_shape)

    def squared_error(self, params: Params, x: Batch, z: Latents) -> Array:
        """Returns the mean of (x - E[x | z])^2 over each example's features."""
        outputs = self.decode(params, z, self.label_of(x))
        errors = self.apply_likelihood(params, "squared_errors", outputs, _flatten_features(x))
        total = self._mask_missing(x, errors).sum(-1)
        return total / self._mask_missing(x, jnp.ones_like(errors)).sum(-1)

    def sample_prior(self, params: Params, key: Array, count: int) -> Latents:
        """Returns `count` draws of z from the model."""
        layers = [self._get_top_prior(params).sample(key, count)]
        for level in range(len(self.upper_layers) + 1, 1, -1):
            below = self._get_layer_prior(params, level, layers[0])
            layers.insert(0, below.sample(jax.random.fold_in(key, level + 1)))
        return tuple(layers) if self.upper_layers else layers[0]

    def simulate(self, params: Params, key: Array, count: int) -> tuple[Batch, Latents]:
        """Returns `count` draws of (x, z). A conditional model cycles through the labels."""
        latent_key, noise_key = jax.random.split(key)
        z = self.sample_prior(params, latent_key, count)
        label = jnp.arange(count) % self.num_labels if self.num_labels else None
        x = self.apply_likelihood(params, "sample", noise_key, self.decode(params, z, label))
        return make_batch(x.reshape(count, *self.data_shape), label), z

    def expected_log_likelihood(self, params: Params, x: Batch, q: Distribution) -> Array:
        """Returns the exact E_q[log p(x | z)]. Raises if the decoder has no closed form."""
        return algebra.integrate_log_likelihood(self, params, x, q)

    def curvature(self, params: Params, x: Batch) -> Callable[[Latents], Latents] | None:
        """Returns z -> the diagonal of log p(x | z)'s Hessian, if the decoder is linear."""
        return algebra.make_curvature_fn(self, params, x)

    def likelihood_precision(self, params: Params, x: Batch, z: Array) -> Array | None:
        """Returns the Gauss-Newton approximation of minus the Hessian of log p(x | z) at `z`."""
        return algebra.compute_gauss_newton(self, params, x, z)

    def baseline_input(self, x: Batch) -> Array:
        """Returns the input of a learned baseline: the centered encoder input, and any label."""
        inputs = self._get_encoder_input(x)
        centered = inputs - jnp.broadcast_to(self.data_mean, inputs.shape)
        return flatten_batch((centered, self._encode_label(self.label_of(x))))

    def example_batch(self) -> Batch:
        """Returns a batch of one all-zero stored example, for its shapes."""
        x = jnp.zeros((1, *self.data_shape))
        return make_batch(x, jnp.zeros(1, jnp.int32) if self.num_labels else None)

    def adapted_to(self, examples: Batch) -> tuple[Self, Batch]:
        """Validates stored examples, and adapts the model to them.

        Args:
            examples: An array of examples or, with labels, a dict.

        Returns:
            The model, with `missing` set if needed, and `examples` as `from_arrays` stores them.
        """
        model, x = self, get_features(examples)
        if self.scaling and is_far_from_zero(*self.scaling):
            # Subtract the shift on the host, since float32 on the device would lose precision.
            x = np.asarray(x, np.float64) - self.scaling[0]
            model = self._remove_shift()
        dataset = build_unsplit_dataset(x, self.label_of(examples))
        dataset = self.likelihood.convert_dataset(dataset, is_scaled=bool(self.scaling))
        check_dataset(dataset, self.likelihood, self.data_shape, self.num_labels)
        if not self.missing and dataset.has_missing():
            model = dataclasses.replace(model, missing=True)
        return model, dataset.examples(self.uses_labels)[0]

    def handle_outliers(self, dataset: Dataset, held_out: Dataset) -> tuple[Dataset, list[str]]:
        """Returns `held_out`, clipped near the range of `dataset` if needed, and warnings."""
        return handle_outliers(self.likelihood, dataset, held_out)

    def adapt_schema(self, schema: tuple[Column, ...]) -> tuple[Column, ...]:
        """Returns the columns of `schema` with the types that the likelihood gives them."""
        return self.likelihood.adapt_schema(schema)

    def separate_units(self, statistics: DataStatistics) -> tuple[Self, FeatureUnits]:
        """Prepares the model for new examples, which are converted to its units on the host.

        Args:
            statistics: The statistics of the training data.

        Returns:
            The model, which takes missing cells and subtracts no shift, and the conversion.
        """
        shift, scale = self.scaling or (0, None)
        schema = self.adapt_schema(statistics.schema) if statistics.is_table else ()
        stds = [max(c.spread, 1) if c.stepped else 1 for c in get_feature_columns(schema)] or 1
        units = FeatureUnits(shift, scale, self._is_pixel_dtype(statistics.dtype), stds)
        return dataclasses.replace(self._remove_shift(), missing=True), units

    def apply_likelihood(self, params: Params, method: str | None, *inputs: Array) -> Array:
        """Calls the likelihood's `method`, or `__call__` if that is None, on `inputs`."""
        return self.likelihood.apply({"params": params["likelihood"]}, *inputs, method=method)  # type: ignore[return-value]

    def label_of(self, x: Batch) -> Array | None:
        """Returns the class indices in `x`, or None unless the model is conditional."""
        if self.num_labels and get_labels(x) is None:
            raise UsageError('a conditional model takes {"x": examples, "label": class indices}')
        return get_labels(x) if self.num_labels else None

    @property
    def uses_labels(self) -> bool:
        """Whether a batch must carry labels."""
        return self.num_labels > 0

    @property
    def is_built_in(self) -> bool:
        """Whether every module is defined in `mcvae.models`."""
        return all(type(x).__module__.startswith("mcvae.models.") for x in self._modules)

    @property
    def _modules(self) -> list[nn.Module]:
        upper = [module for pair in self.upper_layers for module in pair]
        return [self.encoder, self.decoder, self.likelihood, self.prior, *upper]

    def _is_pixel_dtype(self, dtype: Any) -> bool:
        """Returns whether stored examples of `dtype` are gray levels, to be divided by 255."""
        return np.dtype(dtype) == np.uint8 and self.likelihood.pixels and not self.scaling

    def _remove_shift(self) -> Self:
        scaling = self.scaling and (0 * self.scaling[0], self.scaling[1])
        return dataclasses.replace(self, scaling=scaling)

    def _get_links(self, params: Params) -> list[Callable[[Latents], Distribution]]:
        return [
            functools.partial(call_module, up, params[f"encoder_{level}"])
            for level, (up, _) in enumerate(self.upper_layers, 2)
        ]

    def _get_top_prior(self, params: Params) -> Distribution:
        encode = functools.partial(self._encode_top_layer, params)
        return call_module(self.prior, params["prior"], self._top_template, encode=encode)

    def _get_layer_prior(self, params: Params, level: int, above: Latents) -> Distribution:
        """Returns the prior of layer `level` - 1, given the draw `above`. Levels start at 1."""
        return call_module(self.upper_layers[level - 2][1], params[f"decoder_{level}"], above)

    def _encode_top_layer(self, params: Params, inputs: Array) -> Normal:
        """Returns the top layer's Gaussian for `inputs`, feeding each layer the mean below it."""
        label = self._make_zero_label(len(inputs))
        q = call_module(self.encoder, params["encoder"], inputs, label=label)
        for link in self._get_links(params):
            q = link(q.map_leaves(lambda leaf: leaf.center))
        if not isinstance(q := q.base if isinstance(q, Flow) else q, Normal):
            raise UsageError(f"this `prior` needs a Normal or Flow, not a {type(q).__name__}")
        return q

    @functools.cached_property
    def _top_template(self) -> Distribution:
        """The top layer's posterior for one example, with ones for its parameters."""

        def init_top_posterior() -> Distribution:
            x, key = jnp.zeros((1, *self.data_shape)), jax.random.key(0)
            inputs, label = self._get_encoder_input(x), self._make_zero_label(1)
            q = init_module(self.encoder, key, inputs, label=label)[0]
            for up, _ in self.upper_layers:
                q = init_module(up, key, _make_placeholder(q))[0]
            return q

        return jax.tree.map(lambda x: np.ones(x.shape, x.dtype), jax.eval_shape(init_top_posterior))

    def _encode_label(self, label: Array | None) -> Array | None:
        if self.num_labels and label is None:
            raise UsageError("a conditional model needs a label for each draw")
        return jax.nn.one_hot(label, self.num_labels) if self.num_labels else None

    def _make_zero_label(self, count: int) -> Array | None:
        return jnp.zeros((count, self.num_labels)) if self.num_labels else None

    def _get_encoder_input(self, x: Batch) -> Array:
        if self.missing:
            return self.likelihood.encode_incomplete(get_features(x))
        return self.likelihood.encoder_input(get_features(x))

    def _mask_missing(self, x: Batch, terms: Array) -> Array:
        return jnp.where(jnp.isnan(_flatten_features(x)), 0, terms) if self.missing else terms


def _flatten_features(x: Batch) -> Array:
    return flatten_batch(get_features(x))


def _make_placeholder(q: Distribution) -> Latents:
    return q.map_leaves(lambda leaf: leaf.make_placeholder())
