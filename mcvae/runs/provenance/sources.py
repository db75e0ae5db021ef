"""Digests of source code: mcvae's own, and the user's code that a run's settings name."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from mcvae.runs.provenance.definitions import Definition

_PACKAGE_DIR = Path(__file__).parents[2]
# A clone keeps the experiments beside the library, and a wheel inside it.
_EXPERIMENTS_DIR = _PACKAGE_DIR / "experiments"
if not _EXPERIMENTS_DIR.is_dir():
    _EXPERIMENTS_DIR = _PACKAGE_DIR.parent / "experiments"

# Each imported module's digest when it was first seen. A reload makes a new spec.
_initial_digests: dict[str, tuple[ModuleSpec, str]] = {}


def compute_digest(content: str | bytes) -> str:
    """Returns the first 16 hexadecimal digits of the SHA-256 of `content`."""
    content = content.encode() if isinstance(content, str) else content
    return hashlib.sha256(content).hexdigest()[:16]


@functools.cache
def compute_mcvae_digest() -> str:
    """Returns the digest of all of mcvae's source, which is equal for a clone and its wheel."""
    files = {*_PACKAGE_DIR.rglob("*.py"), *_EXPERIMENTS_DIR.rglob("*.py")}
    return compute_digest("".join(sorted(compute_digest(_read_source(path)) for path in files)))


def is_user_file(file: str) -> bool:
    """Returns whether `file` is outside the standard library, installed packages and mcvae."""
    path = Path(file)
    installed = {"site-packages", "dist-packages"}.intersection(path.parts)
    return not (installed or _is_stdlib_or_mcvae(path) or file.startswith("<"))


def compute_user_digests(names: Iterable[str]) -> dict[str, str]:
    """Returns the digest of each module that the package.module:name `names` name or import.

    An import inside a function counts even before it runs. An installed package is followed only
    if one of `names` is in it.
    """
    digests, pending, packages = {}, list[str](), set[str]()
    for module, _, attribute in (name.partition(":") for name in names):
        if module == "__main__":
            definition = Definition(attribute)
            digests[f"definition of {attribute}"] = compute_digest(definition.text)
            pending += definition.modules
        else:
            packages.add(module.partition(".")[0])
            pending.append(module)
    visited = {"__main__"}
    while pending:
        if (name := pending.pop()) in visited:
            continue
        visited.add(name)
        if (spec := _find_spec(name, packages)) is None:
            continue
        pending += [parent] if (parent := name.rpartition(".")[0]) else []
        if spec.has_location and Path(str(spec.origin)).is_file():
            source = _read_source(Path(str(spec.origin)))
            digests[f"module {name}"] = _get_loaded_digest(name, compute_digest(source))
            pending += _find_imports(source, name if spec.submodule_search_locations else parent)
    return dict(sorted(digests.items()))


def get_module_names(inputs: Iterable[str]) -> list[str]:
    """Returns the modules that the keys of `compute_user_digests` in `inputs` name, sorted."""
    names = ("module __main__" if x.startswith("definition of ") else x for x in inputs)
    return sorted({name.removeprefix("module ") for name in names if name.startswith("module ")})


def find_code_directory(module_names: Sequence[str]) -> Path:
    """Returns the directory of the first of `module_names`, or else the working directory."""
    if not module_names or (name := module_names[0]) == "__main__":
        file = getattr(sys.modules["__main__"], "__file__", None)
    else:
        file = getattr(_find_spec(name, {name.partition(".")[0]}), "origin", None)
    return Path(file).absolute().parent if file else Path()


def _read_source(path: Path) -> bytes:
    return path.read_bytes().replace(b"\r\n", b"\n")


def _is_stdlib_or_mcvae(path: Path) -> bool:
    if path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in path.parts:
        return True
    return path.is_relative_to(_PACKAGE_DIR) or path.is_relative_to(_EXPERIMENTS_DIR)


def _find_spec(name: str, packages: set[str]) -> ModuleSpec | None:
    """Returns the spec of the user's module `name`, or None, without importing anything."""
    parent, _, basename = name.rpartition(".")
    if name in sys.modules:
        spec = getattr(sys.modules[name], "__spec__", None)
    elif not parent:
        spec = importlib.util.find_spec(name)
    else:
        directories = getattr(_find_spec(parent, packages), "submodule_search_locations", None)
        # Under its full name, a namespace package would need its parent in sys.modules.
        spec = PathFinder.find_spec(basename, list(directories)) if directories else None
    if spec is None:
        return None
    locations = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
    if (location := next(iter(locations), None)) is None:
        return None
    is_named = name.partition(".")[0] in packages and not _is_stdlib_or_mcvae(Path(location))
    return spec if is_named or is_user_file(location) else None


def _get_loaded_digest(name: str, disk_digest: str) -> str:
    """Returns `disk_digest`, or a distinct value if module `name` was edited but not reloaded."""
    if (spec := getattr(sys.modules.get(name), "__spec__", None)) is None:
        return disk_digest
    if name not in _initial_digests or _initial_digests[name][0] is not spec:
        _initial_digests[name] = spec, disk_digest
    loaded = _initial_digests[name][1]
    return disk_digest if loaded == disk_digest else compute_digest(loaded + disk_digest)


@functools.lru_cache(maxsize=1024)
def _find_imports(source: bytes, package: str) -> tuple[str, ...]:
    """Returns every name that `source`, a module of `package`, may import as a module."""
    names: list[str] = []
    with contextlib.suppress(SyntaxError, ValueError):  # Compiled, or not yet imported and broken.
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Import():
                    names += [alias.name for alias in node.names]
                case ast.ImportFrom() if package.count(".") + bool(package) >= node.level:
                    relative_name = "." * node.level + (node.module or "")
                    base = importlib.util.resolve_name(relative_name, package)
                    names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
                case ast.Call(args=[ast.Constant(str(name)), *_]):
                    if ast.unparse(node.func).endswith(("import_module", "__import__")):
                        names.append(package + name if name.startswith(".") else name)
    return tuple(name for name in names if name.partition(".")[0].isidentifier())
