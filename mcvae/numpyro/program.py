"""A NumPyro model and guide, as distributions to sample and log-density terms to sum."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers
from numpyro.primitives import Messenger
from numpyro.util import check_model_guide_match

from mcvae._core.errors import UsageError
from mcvae.distributions import CONTINUOUS, Distribution, Leaf
from mcvae.distributions.base import PartSpec
from mcvae.numpyro.sites import Latent, Site, compute_site_log_prob, get_plate_dim, is_latent

SiteDraws = Mapping[str, Array]  # The draw of each site's leaf, by site name.


class GuideSite(NamedTuple):
    """The static description of a latent site, from one run of the guide."""

    spec: PartSpec
    placeholder_z: Array
    plates: dict[str, int]

    @property
    def is_scored(self) -> bool:
        return self.spec.kind not in CONTINUOUS


class Terms(NamedTuple):
    """The terms of log p - log q, each multiplied by the scale of its site."""

    local: list[Array]  # Inside the plate: one number per entry.
    shared: list[Array]  # Outside the plate: scalars.


class _DrawHandler(Messenger):
    """Sets the value of each latent site from the draw `get_draw(name, leaf)`."""

    def __init__(self, program: "Program", get_draw: Callable[[str, Leaf], Array]) -> None:
        super().__init__()
        self._program, self._get_draw = program, get_draw

    def process_message(self, msg: Site) -> None:
        if not is_latent(msg):
            return
        if msg["value"] is not None:
            raise UsageError(
                f"the guide's site {msg['name']!r} gets its value inside scan, cond or a handler, "
                "where no estimator can draw it; for a sequence, use mcvae.Scan"
            )
        latent = Latent(msg, self._program.plate, self._program.float_bits)
        z = self._get_draw(msg["name"], latent.leaf)
        msg["value"], msg["log_q"] = latent.compute_value_and_log_prob(z)
        msg["latent"], msg["z"] = latent, z


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """The model and guide of one step. Every run has the same subsamples and dropout masks."""

    model: Callable[[], Any]
    guide: Callable[[], Any]
    params: Mapping[str, Any]  # The values of their parameters and mutable state.
    key: Array  # Seeds both.
    plate: str | None = None  # The plate whose entries are the examples.
    float_bits: bool = True  # Whether Bernoulli values are floats instead of integers.
    subsamples: Mapping[str, Array] = dataclasses.field(default_factory=dict)  # Indices, by plate.

    @functools.cached_property
    def guide_trace(self) -> dict[str, Site]:
        """The guide's trace, with placeholders for its draws."""
        return self._run_guide(lambda name, leaf: leaf.make_placeholder(), self.params)

    @functools.cached_property
    def latents(self) -> dict[str, GuideSite]:
        """The guide's latent sites, in order."""
        return {
            name: GuideSite(
                site["latent"].leaf.get_layout()[0],
                site["z"],
                {frame.name: frame.size for frame in site["cond_indep_stack"]},
            )
            for name, site in self.guide_trace.items()
            if "latent" in site
        }

    @property
    def local_sites(self) -> list[str]:
        """The names of the latent sites inside `plate`."""
        return [name for name, site in self.latents.items() if self.plate in site.plates]

    def replace_fields(self, **changes: Any) -> Self:
        """Returns a copy with the fields `changes`, and with this program's subsamples."""
        subsamples = _get_values("plate", self.guide_trace)
        return dataclasses.replace(self, subsamples=subsamples, **changes)

    def get_distribution(self, names: Sequence[str], conditions: SiteDraws) -> Distribution:
        """Returns q of the sites `names`, given the draws `conditions` of other sites."""
        q = _Guide(self, tuple(names), conditions)
        if len(names) > 1:
            return q
        leaves: list[Leaf] = []  # Some estimators accept only a single leaf.
        q.map_leaves(lambda leaf: leaves.append(leaf) or leaf.make_placeholder())  # type: ignore[func-returns-value]
        return leaves[0]

    def compute_terms(self, z: SiteDraws, excluded: Sequence[str] = (), weight: Any = 1.0) -> Terms:
        """Returns the terms at the draws `z`, with placeholders for the other sites.

        The estimator itself subtracts `weight` times the log q of the sites `excluded`.
        """

        def get_draw(name: str, leaf: Leaf) -> Array:
            return z[name] if name in z else leaf.make_placeholder()

        guide = fixed_guide = self._run_guide(get_draw, self.params)
        if any(site.is_scored for name, site in self.latents.items() if name not in excluded):
            # A score has mean zero, so stopping the gradient of log q only reduces the variance.
            fixed_guide = self._run_guide(get_draw, jax.lax.stop_gradient(dict(self.params)))
        model = self._run_model(guide)
        terms = Terms([], [])

        def add_term(site: Site, log_prob: Array, sign: int) -> None:
            log_prob = sign * log_prob * (1.0 if site["scale"] is None else site["scale"])
            if (dim := get_plate_dim(site, self.plate)) is None:
                terms.shared.append(jnp.sum(log_prob))
            else:
                log_prob = jnp.moveaxis(log_prob, dim, 0)
                terms.local.append(log_prob.sum(tuple(range(1, log_prob.ndim))))

        for sign, trace in ((-1, guide), (1, model)):
            for name, site in trace.items():
                if site["type"] != "sample":
                    continue
                if "latent" not in site:
                    add_term(site, compute_site_log_prob(site), sign)
                elif name not in excluded:
                    is_fixed = self.latents[name].is_scored and site["latent"].has_leaf_density
                    add_term(site, (fixed_guide if is_fixed else guide)[name]["log_q"], -1)
                elif not (site["latent"].has_leaf_density and _has_scale(site, weight)):
                    add_term(site, site["log_q"], -1)
                    correction = weight * site["latent"].leaf.log_density(z[name])
                    (terms.local if correction.ndim else terms.shared).append(correction)
        return terms

    def compute_log_likelihood(self, z: SiteDraws) -> Array:
        """Returns the sum of the model's terms at `z`, except those of the sites in `z`."""
        guide = self._run_guide(
            lambda name, leaf: z.get(name, leaf.make_placeholder()), self.params
        )
        sites = [site for name, site in self._run_model(guide).items() if name not in z]
        terms = (compute_site_log_prob(site).sum() for site in sites if site["type"] == "sample")
        return sum(terms, jnp.zeros(()))

    def validate_guide(self) -> None:
        """Raises UsageError if the guide does not match the model, as NumPyro's losses do."""
        try:
            check_model_guide_match(self._model_trace, self.guide_trace)
        except UsageError:
            raise
        except ValueError as error:
            raise UsageError(str(error)) from None

    def get_subsample_scales(self) -> dict[str, float]:
        """Returns size / subsample size for each plate, of the model or guide, that subsamples."""
        sites = *self.guide_trace.values(), *self._model_trace.values()
        plates = (site for site in sites if site["type"] == "plate")
        scales = {site["name"]: site["args"][0] / max(len(site["value"]), 1) for site in plates}
        return {name: scale for name, scale in scales.items() if scale > 1}

    def compute_mutable_state(self, key: Array) -> dict[str, Any]:
        """Returns the mutable state after one run at a draw of the guide, as NumPyro does."""
        if not _get_values("mutable", self.guide_trace, self._model_trace):
            return {}
        keys = dict(zip(self.latents, jax.random.split(key, len(self.latents)), strict=True))
        guide = self._run_guide(lambda name, leaf: leaf.sample(keys[name]), self.params)
        return _get_values("mutable", guide, self._run_model(guide))

    @functools.cached_property
    def _model_trace(self) -> dict[str, Site]:
        return self._run_model(self.guide_trace)

    def _run_guide(self, get_draw: Callable[[str, Leaf], Array], params: Any) -> dict[str, Site]:
        seed = handlers.seed(rng_seed=jax.random.fold_in(self.key, 0))
        substitute = handlers.substitute(data={**params, **self.subsamples})
        with seed, handlers.trace() as trace, _DrawHandler(self, get_draw), substitute:
            self.guide()
        return trace

    def _run_model(self, guide: dict[str, Site]) -> dict[str, Site]:
        state = _get_values("mutable", guide)
        replayed = {name: site for name, site in guide.items() if not site.get("is_observed")}
        seed = handlers.seed(rng_seed=jax.random.fold_in(self.key, 1))
        substitute = handlers.substitute(data={**self.params, **self.subsamples, **state})
        with seed, handlers.trace() as trace, substitute, handlers.replay(trace=replayed):
            self.model()
        for name, site in trace.items():
            if is_latent(site) and name not in replayed:
                raise UsageError(f"the model's latent site {name!r} is not in the guide")
        return trace


class _Guide(Distribution):
    """The distribution of the guide's sites `names`. A draw is a tuple with one array per site."""

    static_fields = ("program", "names", "conditions")

    def __init__(self, program: Program, names: tuple[str, ...], conditions: SiteDraws) -> None:
        self.program, self.names, self.conditions = program, names, conditions

    def map_leaves(self, visit: Callable[[Leaf], Array]) -> tuple[Array, ...]:
        def get_draw(name: str, leaf: Leaf) -> Array:
            if name in self.names:
                return visit(leaf)
            return self.conditions[name] if name in self.conditions else leaf.make_placeholder()

        trace = self.program._run_guide(get_draw, self.program.params)
        return tuple(trace[name]["z"] for name in self.names)

    def flatten_draw(self, z: Sequence[Array]) -> list[Array]:
        return list(z)

    def get_layout(self) -> tuple[PartSpec, ...]:
        return tuple(self.program.latents[name].spec for name in self.names)

    def get_structures(self) -> set[str]:
        return {"chain"}

    def get_draw_spec(self) -> Any:
        draws = (self.program.latents[name].placeholder_z for name in self.names)
        return tuple(jax.ShapeDtypeStruct(z.shape, z.dtype) for z in draws)


def name_draws(names: Sequence[str], z: Any) -> dict[str, Array]:
    """Returns the draw `z` of `Program.get_distribution(names, ...)` as a dict by site name."""
    return dict(zip(names, z if len(names) > 1 else [z], strict=True))


def _get_values(site_type: str, *traces: dict[str, Site]) -> dict[str, Any]:
    sites = (site for trace in traces for site in trace.values())
    return {site["name"]: site["value"] for site in sites if site["type"] == site_type}


def _has_scale(site: Site, weight: Any) -> bool:
    """Returns whether the scale of `site` is known, while tracing, to equal `weight`."""
    scale = 1.0 if site["scale"] is None else site["scale"]
    are_numbers = isinstance(scale, int | float) and isinstance(weight, int | float)
    return scale is weight or (are_numbers and scale == weight)
