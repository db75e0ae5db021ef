"""The settings of the model, and the functions that build it."""

import dataclasses
import inspect
import itertools
import math
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from mcvae import models
from mcvae._core.errors import UsageError
from mcvae._core.settings import resolve_function, resolve_name, setting
from mcvae.data import Dataset, DataStatistics
from mcvae.data.tables.columns import get_feature_columns
from mcvae.models.checks import check_methods
from mcvae.models.priors import PRIORS
from mcvae.runs.config.data import DataConfig

BUILTIN_MODULES: dict[str, dict[str, Any]] = {
    "encoder": {"mlp": models.MLPEncoder, "skip": models.SkipEncoder, "conv": models.ConvEncoder},
    "decoder": {"mlp": models.MLPDecoder, "skip": models.SkipDecoder, "conv": models.ConvDecoder},
    "prior": PRIORS,
    "likelihood": {
        "mse": models.SquaredError,
        "bernoulli": models.BernoulliLikelihood,
        "gaussian": models.GaussianLikelihood,
        "poisson": models.PoissonLikelihood,
        "negative_binomial": models.NegativeBinomialLikelihood,
        "columns": models.ColumnsLikelihood,
    },
}
# Maps a module's field to the setting that supplies its value.
_SETTING_BY_FIELD = {
    **{name: name for name in ("latent", "latent_size", "num_classes", "hidden", "activation")},
    **{name: name for name in ("posterior", "num_components")},
    "dtype": "precision",
}
_OVERRIDDEN_FIELDS = ("posterior", "scale", "initial_scale", "per_feature")


@dataclasses.dataclass(frozen=True)
class ModelConfig(DataConfig):
    """The settings of the model."""

    model: str | None = setting(
        None, "package.module:name of a function that builds a model from the data's statistics."
    )
    model_options: tuple[str, ...] = setting((), "Its keyword arguments, as in width=64,depth=2.")
    latent: str = setting("gaussian", "The type of latent variable.", choices=models.LATENTS)
    latent_size: tuple[int, ...] = setting(
        (20,), "Latent variables in each layer.", least=1, below=2**31
    )
    num_classes: int = setting(10, "Classes of a categorical variable.", least=2, below=2**31)
    hidden: tuple[int, ...] = setting(
        (400,), "Widths of the hidden layers; empty for linear.", least=1, below=2**31
    )
    activation: str | None = setting(
        None,
        "The activation function: by default relu, or leaky_relu with discrete latents.",
        choices=tuple(models.ACTIVATIONS),
    )
    encoder: str = setting("mlp", "mlp, skip, conv, or package.module:name of a Linen module.")
    decoder: str = setting("mlp", "mlp, skip, conv, or package.module:name of a Linen module.")
    posterior: str = setting(
        "diagonal", "The form of q for Gaussian latents.", choices=tuple(models.POSTERIORS)
    )
    prior: str = setting("standard", "standard, mixture, vamp, or package.module:name.")
    num_components: int = setting(
        100, "Components of a mixture or vamp prior.", least=1, below=2**31
    )
    likelihood: str = setting(
        "mse",
        "The distribution of a pixel or cell: mse, bernoulli, gaussian, poisson, "
        "negative_binomial, columns (chosen by each column's type), or package.module:name.",
    )
    noise_scale: float = setting(
        0.25, "The fixed standard deviation of the mse likelihood.", above=0
    )
    precision: str = setting(
        "float32", "The dtype of matrix products.", choices=("float32", "bfloat16")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.latent_size:
            raise UsageError("`latent_size` needs at least one layer")
        get_likelihood_class(self)

    def resolved(self) -> dict[str, Any]:
        # On discrete draws ReLUs become inactive in the first steps, and the posterior collapses.
        default = "relu" if self.latent == "gaussian" else "leaky_relu"
        return super().resolved() | {"activation": self.activation or default}

    def get_source_config(self) -> DataConfig:
        config = super().get_source_config()
        if self.model is None and get_likelihood_class(self).needs_column_types:
            return dataclasses.replace(config, detect_columns=True)
        return config

    def prepare_dataset(self, dataset: Dataset) -> Dataset:
        dataset = super().prepare_dataset(dataset)
        if self.model is not None:
            return dataset
        likelihood = get_likelihood_class(self)
        return likelihood.convert_dataset(dataset, likelihood.standardized and dataset.is_table)


def build_model(
    config: ModelConfig, statistics: DataStatistics, expects_missing: bool
) -> models.Model:
    """Returns the user's `config.model`, or else a VAE of the modules that `config` names."""
    if config.model is None:
        return _build_vae(config, scale_statistics(config, statistics), expects_missing)
    builder = resolve_function(config, "model", "model_options", ["statistics"])
    check_methods(model := builder(statistics))
    return model


def get_likelihood_class(config: ModelConfig) -> type[models.Likelihood]:
    """Returns the class of `config.likelihood`, which determines how the data is prepared."""
    likelihood = _resolve_module("likelihood", config.likelihood)[0]
    likelihood_class = likelihood if inspect.isclass(likelihood) else type(likelihood)
    if not issubclass(likelihood_class, models.Likelihood):
        raise UsageError(f"`likelihood={config.likelihood}` must be an mcvae.models.Likelihood")
    return likelihood_class


def scale_statistics(config: ModelConfig, statistics: DataStatistics) -> DataStatistics:
    """Returns `statistics` with the scaling that the likelihood of `config` requires."""
    if config.model is not None:
        return statistics
    return get_likelihood_class(config).scale_statistics(statistics)


def check_model_settings_used(config: ModelConfig) -> None:
    """Raises `UsageError` for a non-default setting of `config` that the model would ignore."""

    def is_overridden(name: str) -> bool:
        return getattr(config, name) != getattr(type(config), name)

    if config.model is not None:
        names = *BUILTIN_MODULES, *_SETTING_BY_FIELD.values(), "noise_scale"
        for name in filter(is_overridden, names):
            raise UsageError(f"`{name}` has no effect on your own `model`; use `model_options`")
        return
    if config.model_options:
        raise UsageError("`model_options` needs a `model`")
    modules = [_resolve_module(role, getattr(config, role)) for role in BUILTIN_MODULES]
    used_fields = {field for _, fields in modules for field in fields}
    if len(config.latent_size) > 1:  # The modules between layers are built in.
        used_fields |= set(_resolve_module("encoder", "mlp")[1]) - {"posterior"}
    for field, name in _SETTING_BY_FIELD.items():
        if is_overridden(name) and field not in used_fields:
            raise UsageError(
                f"`{name}` has no effect: no module has a field {field!r} with no default"
            )


def _build_vae(
    config: ModelConfig, statistics: DataStatistics, expects_missing: bool
) -> models.VAE:
    if config.conditional and not statistics.classes:
        raise UsageError("`conditional` needs data with labels; a table needs its `label_column`")
    settings, sizes, shape = config.resolved(), config.latent_size, statistics.shape
    fields: dict[str, Any] = {
        **{field: settings[name] for field, name in _SETTING_BY_FIELD.items()},
        "latent_size": sizes[0],
        "dtype": jnp.bfloat16 if config.precision == "bfloat16" else None,
        "data_shape": shape,
        "columns": tuple(get_feature_columns(statistics.schema)),
    }
    scales = {"scale": config.noise_scale, "initial_scale": statistics.spread}
    scales["per_feature"] = statistics.is_table
    likelihood: Any = _build_module("likelihood", config.likelihood, fields | scales)
    output_bias = likelihood.outputs_for(statistics.mean)
    output_shape = (*shape[:-1], np.size(output_bias) // math.prod(shape[:-1]))
    fields["output_bias"] = np.reshape(output_bias, output_shape)
    fields["data_mean"] = likelihood.encode_mean(statistics.mean)
    is_scaled = likelihood.standardized and not statistics.has_uint8_images

    def build_link(size: int) -> nn.Module:
        overrides = {"latent_size": size, "data_mean": 0.0, "posterior": "diagonal"}
        return _build_module("encoder", "mlp", fields | overrides)

    decoder_fields = {"hidden": config.hidden[::-1], "data_shape": output_shape}
    return models.VAE(
        _build_module("encoder", config.encoder, fields),
        _build_module("decoder", config.decoder, fields | decoder_fields),
        shape,
        likelihood,
        tuple((build_link(upper), build_link(lower)) for lower, upper in itertools.pairwise(sizes)),
        statistics.missing or expects_missing,
        _build_module("prior", config.prior, fields | {"latent_size": sizes[-1]}),
        len(statistics.classes) if config.conditional else 0,
        fields["data_mean"],
        (statistics.shift, statistics.scale) if is_scaled else None,
    )


def _resolve_module(role: str, name: str) -> tuple[Any, list[str]]:
    """Returns the Linen module or class for `name`, and the names of the fields to fill in."""
    module = resolve_name(role, name, BUILTIN_MODULES[role])
    if isinstance(module, nn.Module):
        return module, []
    if not (inspect.isclass(module) and issubclass(module, nn.Module)):
        raise UsageError(f"`{role}={name}` must be a Flax Linen module, or a class of one")
    # Settings override the defaults of built-in modules, but not those of a user's.
    fields = inspect.signature(module).parameters.values()
    overridden = _OVERRIDDEN_FIELDS if name in BUILTIN_MODULES[role] else ()
    return module, [
        field.name
        for field in fields
        if field.kind is field.POSITIONAL_OR_KEYWORD
        and (field.default is field.empty or field.name in overridden)
    ]


def _build_module(role: str, name: str, fields: dict[str, Any]) -> nn.Module:
    module, required = _resolve_module(role, name)
    if unknown := sorted(set(required) - set(fields)):
        raise UsageError(
            f"`{role}={name}` needs a default for {unknown[0]}; only {', '.join(fields)} are "
            "filled in"
        )
    return module if isinstance(module, nn.Module) else module(**{f: fields[f] for f in required})
