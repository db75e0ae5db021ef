"""Sphinx's settings. The source directory is the repository's root, to include the README."""

import dataclasses
import inspect

import mcvae

project = html_title = "mcvae"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = ["build", ".venv*"]
default_role = "code"
html_theme = "furo"
myst_heading_anchors = 3
napoleon_custom_sections = [("Attributes", "params_style")]
autodoc_preserve_defaults = True
autodoc_typehints = "none"

# Methods that estimators call on a distribution, and users do not.
_INNER = (
    "build_path, center, compute_returns_and_scores, encode, flatten_draw, get_alternatives, "
    "get_draw_spec, get_layout, get_noise_spec, get_parameters, get_structures, is_valid, "
    "make_placeholder, map_leaves, map_noise, multiply_covariance, multiply_covariance_under, "
    "sample_conditional_noise, sample_perturbed_logits"
)
autodoc_default_options = {"members": True, "member-order": "bysource"}


def _insert_callables(app, page, source):
    """Inserts the estimators and samplers, callable objects that automodule skips."""
    if page == "docs/reference/docstrings":
        estimators = "".join(f".. autofunction:: mcvae.{name}\n" for name in mcvae.ESTIMATORS)
        samplers = "".join(
            f".. function:: samplers.{name}(key, num_samples, shape)\n\n"
            f"   {' '.join(inspect.getdoc(sampler).split())}\n\n"
            for name, sampler in mcvae.samplers.SAMPLERS.items()
        )
        source[0] = source[0].format(estimators=estimators, samplers=samplers, inner=_INNER)


def _add_settings(app, what, name, target, options, lines):
    """Appends the help text of each setting to the docstring of a config class."""
    if what == "class" and dataclasses.is_dataclass(target):
        fields = [field for field in dataclasses.fields(target) if "help" in field.metadata]
        lines += ["", *(f":param {field.name}: {field.metadata['help']}" for field in fields), ""]


def setup(app):
    app.connect("source-read", _insert_callables)
    app.connect("autodoc-process-docstring", _add_settings)
