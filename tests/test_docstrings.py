"""The public functions describe their arguments and results."""

import inspect
import re

import pytest

import mcvae
from mcvae import closed_form, diagnostics, estimators, integration, testing

EXPORTED = {
    **{
        name: getattr(module, name)
        for module in (estimators, integration, diagnostics, testing)
        for name in module.__all__
    },
    **{name: getattr(mcvae, name) for name in ("ais", "estimator", "figure", "unchecked")},
    "linear_squared_error": closed_form.linear_squared_error,
    "hidden_squared_error": closed_form.hidden_squared_error,
}
METHODS = {
    f"{name}.{method}": function
    for name, owner in EXPORTED.items()
    if inspect.isclass(owner)
    for method, function in vars(owner).items()
    if inspect.isfunction(function) and not method.startswith("_")
}
FUNCTIONS = METHODS | {
    name: value
    for name, value in EXPORTED.items()
    if callable(value) and not inspect.isclass(value)
}
FUNCTIONS |= {
    name: value
    for module in (mcvae, mcvae.data, mcvae.models, mcvae.runs, mcvae.training)
    for name in module.__all__
    if inspect.isfunction(value := getattr(module, name))
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_matches_signature(name):
    signature, text = inspect.signature(FUNCTIONS[name]), inspect.getdoc(FUNCTIONS[name])
    arguments = text.partition("\nArgs:\n")[2].partition("\n\n")[0]
    described = ", ".join(re.findall(r"^    \**(\w[\w, ]*):", arguments, re.MULTILINE))
    assert described == ", ".join(x for x in signature.parameters if x != "self")
    assert ("\nReturns:\n" in text) == (signature.return_annotation is not None)
