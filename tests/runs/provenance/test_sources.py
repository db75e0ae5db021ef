"""Digests of the user's modules and definitions."""

import sys
import types

from mcvae.runs.provenance import sources

DECODER = """
import flax.linen as nn

class Decoder(nn.Module):
    @nn.compact
    def __call__(self, z):
        return {} * nn.Dense(49)(z)
"""


def test_every_import_form_is_followed_only_into_user_code(write_module):
    write_module("package/__init__.py", "")
    write_module(
        "package/a.py", "import numpy, json, mcvae, absent\nfrom . import b\nfrom ... import far"
    )
    write_module("package/b.py", "import importlib\ndef f():\n    importlib.import_module('late')")
    write_module("late.py", "def broken(")
    write_module("unused.py", "")
    digests = sources.compute_user_digests(["package.a:f", "mcvae:rloo", "os:getcwd"])
    assert list(digests) == [
        "module late",
        "module package",
        "module package.a",
        "module package.b",
    ]
    assert "package" not in sys.modules


def test_nested_namespace_packages_resolve_without_import(write_module, tmp_path):
    (tmp_path / "outer").mkdir()
    write_module("outer/inner/a.py", "from . import b")
    write_module("outer/inner/b.py", "")
    expected = ["module outer.inner.a", "module outer.inner.b"]
    assert list(sources.compute_user_digests(["outer.inner.a:f"])) == expected


def test_edited_module_without_reload_has_a_distinct_digest(write_module, tmp_path):
    write_module("loaded.py", "X = 1")
    __import__("loaded")
    old = sources.compute_user_digests(["loaded:X"])
    (tmp_path / "loaded.py").write_text("X = 2")
    edited = sources.compute_user_digests(["loaded:X"])
    write_module("loaded.py", "X = 2")
    assert old != edited != sources.compute_user_digests(["loaded:X"]) != old


def test_notebook_digest_covers_only_the_globals_it_reads(monkeypatch):
    def compute_digest(cell):
        monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
        exec(cell, vars(main))
        return sources.compute_user_digests(["__main__:Decoder"])

    cell = "def gain(): return GAIN\nGAIN = 2\n" + DECODER.format("gain()")
    assert compute_digest(cell) == compute_digest(cell + "steps = 5")
    edited_cells = (
        cell + "GAIN = 3",
        cell.replace("return GAIN", "return -GAIN"),
        cell.replace("49", "7"),
    )
    assert all(compute_digest(edited_cell) != compute_digest(cell) for edited_cell in edited_cells)
