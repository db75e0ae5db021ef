"""Serializes a definition in a script or notebook to text that changes when the definition does.

A notebook has no file to digest, and the rest of a script, such as its number of steps, may change
without changing the model.
"""

import functools
import inspect
import sys
import zlib
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

import jax
import numpy as np

_SPECIAL_METHODS = ("__init__", "__post_init__", "__call__")


class Definition:
    """A function, class or object of `__main__`, with the globals that it reads.

    Attributes:
        text: Their bytecode, constants and primitive values.
        modules: The other modules that they use.
    """

    def __init__(self, name: str) -> None:
        self._globals = vars(sys.modules["__main__"])
        self._visited: dict[int, Any] = {}
        self.modules: list[str] = []
        self.text = " ".join(self._iterate_tokens(self._globals.get(name.partition(".")[0])))

    def _iterate_tokens(self, x: Any) -> Iterator[str]:
        if isinstance(x, str | bytes | int | float | complex | None):
            yield repr(x)
        elif isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            yield from self._iterate_tokens(jax.random.key_data(x))
        elif isinstance(x, np.ndarray | np.generic | jax.Array):
            yield str(zlib.crc32(np.asarray(x).tobytes()))
        elif isinstance(x, set | frozenset):
            yield from sorted(map(repr, x))
        elif isinstance(x, ModuleType):
            self.modules.append(x.__name__)
        elif isinstance(x, tuple):
            for child in x:
                yield from self._iterate_tokens(child)
        elif id(x) not in self._visited:
            self._visited[id(x)] = x  # The reference prevents reuse of its id.
            yield from self._iterate_tokens(self._get_children(x))

    def _get_children(self, x: Any) -> tuple[Any, ...]:
        if isinstance(x, list | dict):
            return tuple(x.items() if isinstance(x, dict) else x)
        if isinstance(x, CodeType):
            used_globals = [self._globals[name] for name in x.co_names if name in self._globals]
            return x.co_code, x.co_consts, x.co_names, used_globals
        if isinstance(x, functools.partial):
            return x.func, x.args, x.keywords
        if isinstance(x, property):
            return (x.fget,)
        if wrapped := getattr(x, "__wrapped__", None):
            return (wrapped,)
        if (module := getattr(x, "__module__", None)) != "__main__":
            self.modules += [module] if isinstance(module, str) else []
            return (getattr(x, "__qualname__", None),)
        if inspect.isfunction(x):
            closure = inspect.getclosurevars(x).nonlocals
            return x.__code__, x.__defaults__, x.__kwdefaults__, dict(closure)
        attributes = getattr(x, "__dict__", {}).items()
        members = {n: value for n, value in attributes if n in _SPECIAL_METHODS or n[:2] != "__"}
        return members, x.__bases__ if inspect.isclass(x) else type(x)
