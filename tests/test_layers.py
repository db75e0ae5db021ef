"""Imports point in one direction, including those in functions and under TYPE_CHECKING."""

import ast
import graphlib
import importlib.util

import pytest
from helpers import ROOT

# A package may import only itself and earlier ones. A module belongs to its longest prefix here.
LAYERS = [
    "mcvae._core",
    "mcvae.jaxpr_analysis",
    "mcvae.samplers",
    "mcvae.distributions",
    "mcvae.closed_form",
    "mcvae.estimators.core",
    "mcvae.estimators",
    "mcvae.integration",
    "mcvae.diagnostics",
    "mcvae.testing",
    "mcvae.numpyro",
    "mcvae.data",
    "mcvae.models",
    "mcvae.objectives",
    "mcvae.training",
    "mcvae.runs.config",
    "mcvae.runs.provenance",
    "mcvae.runs.storage",
    "mcvae.runs",
    "mcvae.autoencoder",
    "mcvae.inference",
    "mcvae",
    "experiments.report",
    "experiments",
    "experiments.cli",
    "experiments.sweep",
    "experiments.main",
]
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("mcvae", "experiments")
    for path in (ROOT / package).rglob("*.py")
}


def find_imports(module):
    """Returns the absolute name of each module, or attribute of one, that `module` imports."""
    path, names = PATHS[module], set()
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names |= {f"{base}.{alias.name}" for alias in node.names}
    return names


def find_longest_prefix(name, candidates):
    prefixes = (candidate for candidate in candidates if f"{name}.".startswith(f"{candidate}."))
    return max(prefixes, key=len, default=None)


@pytest.fixture(scope="module")
def imports():
    return {module: find_imports(module) for module in PATHS}


@pytest.fixture(scope="module")
def import_graph(imports):
    return {
        module: {find_longest_prefix(name, PATHS) for name in names} - {None}
        for module, names in imports.items()
    }


def test_imports_follow_layer_order(import_graph):
    layers = {module: LAYERS.index(find_longest_prefix(module, LAYERS)) for module in PATHS}
    edges = [(module, target) for module, targets in import_graph.items() for target in targets]
    assert len(edges) > len(PATHS)
    assert [edge for edge in edges if layers[edge[1]] > layers[edge[0]]] == []


def test_every_top_level_module_has_a_layer():
    top_level = {name for name in PATHS if name.startswith("mcvae.") and name.count(".") == 1}
    assert top_level <= set(LAYERS)


def test_import_graph_is_acyclic(import_graph):
    assert len(list(graphlib.TopologicalSorter(import_graph).static_order())) == len(PATHS)


def test_no_private_name_of_another_library_is_imported(imports):
    external = {name for names in imports.values() for name in names} - {"__future__.annotations"}
    external = {name for name in external if not name.startswith(("mcvae", "experiments"))}
    assert [name for name in external if "._" in name] == []


def test_stack_frames_are_read_in_two_modules_only():
    markers = ("_getframe", "currentframe", "inspect.stack", "f_locals")
    readers = [name for name, path in PATHS.items() if any(x in path.read_text() for x in markers)]
    assert sorted(readers) == ["mcvae._core.file_audit", "mcvae.numpyro.svi_frame"]
