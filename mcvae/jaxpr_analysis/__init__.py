"""Static analyses that prove properties of a jaxpr at trace time, and add no compiled code.

Every analysis uses the allowlist in `rules`. Nothing is proved about an unlisted primitive.
"""

from mcvae.jaxpr_analysis.causality import is_provably_causal
from mcvae.jaxpr_analysis.continuity import ContinuityReport, analyze_continuity
from mcvae.jaxpr_analysis.dataflow import Trace, iterate_equations, trace_function
from mcvae.jaxpr_analysis.independence import find_collective, find_coupling
from mcvae.jaxpr_analysis.provenance import Unchecked, unchecked

__all__ = [
    "ContinuityReport",
    "Trace",
    "Unchecked",
    "analyze_continuity",
    "find_collective",
    "find_coupling",
    "is_provably_causal",
    "iterate_equations",
    "trace_function",
    "unchecked",
]
