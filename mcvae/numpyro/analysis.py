"""Jaxpr analyses of a program: its independent plates, its use of bits, and its continuity."""

import dataclasses
from collections.abc import Collection
from typing import Any

from mcvae.distributions import DISCRETE
from mcvae.jaxpr_analysis import ContinuityReport, analyze_continuity, find_coupling, trace_function
from mcvae.numpyro.program import Program
from mcvae.numpyro.sites import NotSeparableError


def select_bit_dtype(program: Program) -> Program:
    """Returns `program` with Bernoulli values as floats if the model is differentiable in them.

    A model that indexes with them, or only compares them, is not. They are then integers, so that
    an estimator that needs their gradient raises an error.
    """
    int_program = dataclasses.replace(program, float_bits=False).replace_fields()
    latents = int_program.latents.items()
    bits = {name: site.placeholder_z for name, site in latents if site.spec.kind == "bernoulli"}
    if not bits:
        return int_program
    float_program = int_program.replace_fields(float_bits=True)
    trace = trace_function(float_program.compute_log_likelihood, bits)
    report = analyze_continuity(trace, ())
    return float_program if trace and not report.nondifferentiable_parts else int_program


def select_plate(program: Program, site_names: list[str]) -> Program:
    """Returns `program` split along the largest provably independent plate of `site_names`, if any.

    A plate qualifies if no entry's draws affect another entry's terms, or a term outside the plate.
    """
    sizes = dict(item for name in site_names for item in program.latents[name].plates.items())
    for plate in sorted((name for name in sizes if sizes[name] > 1), key=lambda name: -sizes[name]):
        candidate = program.replace_fields(plate=plate)
        try:
            local_sites = candidate.local_sites
        except NotSeparableError:
            continue
        if not find_coupling(_trace_terms(candidate, local_sites), (sizes[plate],)):
            return candidate
    return program


def analyze_program_continuity(program: Program) -> ContinuityReport:
    """Analyzes log p - log q in all latent sites, which the report indexes in the guide's order."""
    has_density = [site.spec.kind not in DISCRETE for site in program.latents.values()]
    return analyze_continuity(_trace_terms(program, program.latents), has_density)


def _trace_terms(program: Program, names: Collection[str]) -> Any:
    draws = tuple(program.latents[name].placeholder_z for name in names)
    return trace_function(lambda z: program.compute_terms(dict(zip(names, z, strict=True))), draws)
