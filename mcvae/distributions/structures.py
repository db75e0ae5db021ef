"""Distributions composed of several parts."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array

from mcvae._core.errors import UsageError, UsageTypeError
from mcvae.distributions.base import Distribution, Leaf, PartSpec


class Joint(Distribution):
    """Independent named parts: `Joint({"a": q1, "b": q2})`. A draw is a dict with the same keys."""

    array_fields = ("parts",)

    def __init__(self, parts: Mapping[str, Distribution]) -> None:
        if not isinstance(parts, Mapping):
            raise UsageTypeError(f"Joint takes a dict of named parts, got {type(parts).__name__}")
        if not parts:
            raise UsageError("`parts` is empty; Joint needs at least one part")
        # Sorted as JAX sorts a dict, so that a draw is the same inside and outside jit.
        self.parts = {name: _validate_part(parts[name], f"part {name!r}") for name in sorted(parts)}
        self.get_layout()

    def map_leaves(self, visit: Callable[[Leaf], Array]) -> dict[str, Any]:
        return {name: part.map_leaves(visit) for name, part in self.parts.items()}

    def flatten_draw(self, z: Mapping[str, Any]) -> list[Any]:
        return [x for name, part in self.parts.items() for x in part.flatten_draw(z[name])]

    def get_layout(self) -> tuple[PartSpec, ...]:
        return _merge_specs(list(self.parts.values()))

    def get_structures(self) -> set[str]:
        return {"joint"}.union(*(part.get_structures() for part in self.parts.values()))


class Chain(Distribution):
    """`first`, then one distribution per link, given the previous draw. A draw is a tuple.

    If a link needs several earlier draws, nest: Chain(Chain(q1, link2), link3) passes
    (z1, z2) to link3.
    """

    array_fields = ("first",)
    static_fields = ("links",)

    def __init__(self, first: Distribution, *links: Callable[[Any], Distribution]) -> None:
        self.first, self.links = _validate_part(first, "`first` of a Chain"), links
        if not all(map(callable, links)):
            raise UsageTypeError(f"`links` must map a draw to a distribution, got {links!r}")

    def map_leaves(self, visit: Callable[[Leaf], Array]) -> tuple[Any, ...]:
        draws = [self.first.map_leaves(visit)]
        for link in self.links:
            draws.append(link(draws[-1]).map_leaves(visit))
        return tuple(draws)

    def flatten_draw(self, z: Sequence[Any]) -> list[Any]:
        structure: Any = jax.tree.structure(self.get_draw_spec())
        return structure.flatten_up_to(tuple(z))

    def get_layout(self) -> tuple[PartSpec, ...]:
        return self._specs[0]

    def get_structures(self) -> set[str]:
        return self._specs[1]

    def get_draw_spec(self) -> Any:
        return self._specs[2]

    @functools.cached_property
    def _specs(self) -> tuple[tuple[PartSpec, ...], set[str], Any]:
        """The part specs, structure kinds and draw spec, computed by tracing the links."""
        results = []

        def trace_links() -> tuple[Any, ...]:
            stages, draws = (
                [self.first],
                [self.first.map_leaves(lambda leaf: leaf.make_placeholder())],
            )
            for link in self.links:
                stages.append(_validate_part(link(draws[-1]), "the result of a Chain's link"))
                draws.append(stages[-1].map_leaves(lambda leaf: leaf.make_placeholder()))
            kinds = {"chain"}.union(*(q.get_structures() for q in stages))
            results.append((_merge_specs(stages), kinds))
            return tuple(draws)

        draw_spec = jax.eval_shape(trace_links)
        return *results[0], draw_spec


def _validate_part(q: Any, label: str) -> Distribution:
    if not isinstance(q, Distribution):
        raise UsageTypeError(f"{label} must be an mcvae distribution, got {type(q).__name__}")
    return q


def _merge_specs(distributions: Sequence[Distribution]) -> tuple[PartSpec, ...]:
    parts = tuple(part for q in distributions for part in q.get_layout())
    shapes = [part.batch_shape for part in parts]
    if len(set(shapes)) > 1:
        raise UsageError(f"all parts must hold the same examples, got batch shapes {shapes}")
    return parts
