"""Records, for the array forms, which terms of a log q were evaluated at a reparameterized draw.

The derivative of such a term is not the score, and it needs no score, because the gradient of the
draw flows through f. The array forms receive only arrays, so `log_prob` stores a record here for
as long as its result is being traced.
"""

import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer

from mcvae._core.derivative_guards import AssumptionError, forbid_derivative_in, has_nonzero_tangent
from mcvae.distributions.tracers import find_ancestors, get_node, has_tangent, verify_tracers

_MESSAGE = (
    "latent_log_joint contains log q of a draw that carries a gradient, so its derivative is not "
    "the score. Draw with q.sample(key, shape, reparameterize=False), or omit that term"
)


class _Record(NamedTuple):
    log_q: weakref.ref[Array]
    terms: list[tuple[Array, Any]]  # Cleared when `log_q` is deleted.
    draws: list[Tracer] | None  # None if a draw is already known to carry a gradient.


_RECORDS: dict[int, _Record] = {}  # By the id of the innermost tracer of log q.


def sum_log_probs(terms: Sequence[tuple[Array, Any]]) -> Array:
    """Sums and records `terms`. Each is (log q, z), with None for a z that has no gradient."""
    log_q = functools.reduce(operator.add, (log_prob for log_prob, _ in terms))
    draws = [z for _, z in terms if isinstance(z, Tracer)]
    if not (isinstance(log_q, Tracer) and draws):
        return log_q
    log_q = log_q + 0  # A new array, which the record does not keep alive.
    node = get_node(log_q)
    nodes = None if any(map(has_tangent, draws)) else list(map(get_node, draws))
    _RECORDS[id(node)] = record = _Record(weakref.ref(log_q), list(terms), nodes)
    weakref.finalize(log_q, record.terms.clear)  # They reference grad's trace, and so `node`.
    weakref.finalize(node, _RECORDS.pop, id(node), None)
    return log_q


def extract_score(log_q: Any) -> Any:
    """Returns `log_q` without the derivative of the terms whose draw carries a gradient.

    Raises AssumptionError if `log_q` has such a term and is not an unmodified result of `log_prob`.
    """
    if not isinstance(log_q, Tracer):
        return log_q
    verify_tracers()
    record = _RECORDS.get(id(get_node(log_q)))
    if record and record.log_q() is log_q:
        return sum(term if z is None else _keep_score(term, z) for term, z in record.terms)
    for node_id in find_ancestors(log_q, _RECORDS):
        if (draws := _RECORDS[node_id].draws) is None:
            raise AssumptionError(_MESSAGE)
        # Under grad of jit, whether the draws carry a gradient is known only after tracing.
        log_q = forbid_derivative_in(draws, log_q, _MESSAGE)
    return log_q


def _keep_score_jvp(primals: Any, tangents: Any) -> tuple[Array, Any]:
    d_log_prob, d_z = tangents
    tangent = jnp.zeros_like(primals[0]) if has_nonzero_tangent(d_z) else d_log_prob
    return _keep_score(*primals), tangent


_keep_score = jax.custom_jvp(lambda log_prob, z: log_prob)
_keep_score.defjvp(_keep_score_jvp, symbolic_zeros=True)
