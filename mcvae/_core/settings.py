"""Frozen, validated settings. The command line derives its flags from their declarations.

Messages put a setting's name in backticks, which the command line replaces with its flag.
"""

import dataclasses
import functools
import importlib
import inspect
import json
import math
import os
import re
import sys
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

from mcvae._core.errors import UsageError, UsageTypeError

# `resolve_name` imports only matching text. The trust check searches saved settings for it.
CODE_NAME = re.compile(r"[^\W\d][\w.-]*:[^\W\d][\w.]*")

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def setting(
    default: Any,
    help: str,
    *,
    choices: Collection[str] | None = None,
    least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    most: float | None = None,
    affects_result: bool = True,
    is_path: Callable[[str], bool] | None = None,
) -> Any:
    """Declares a field of `Settings`, which is also a command-line flag.

    Args:
        default: The default value.
        help: The text that `--help` shows.
        choices: The allowed values.
        least, above, below, most: Bounds on a number, or on each number of a tuple.
        affects_result: If false, the value may change when a run resumes.
        is_path: Returns whether a value names a file or directory. The run then depends on its
            content, not on its location.

    Returns:
        A dataclass field.
    """
    constraints = {"choices": choices, "least": least, "above": above, "below": below, "most": most}
    metadata = {"help": help, "affects_result": affects_result, "is_path": is_path, **constraints}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings that every run has. Decorate a subclass with `with_defaults()`."""

    seed: int = setting(0, "The seed of all random numbers.", least=0, below=2**31)
    platform: str | None = setting(
        None,
        "The device type. By default, JAX's preferred one.",
        choices=("cpu", "gpu", "tpu"),
        affects_result=False,
    )
    allow_changes: bool = setting(
        False,
        "Resume in an existing run directory although its data or code has changed.",
        affects_result=False,
    )
    trust_code: bool = setting(
        False,
        "Import the code that a saved run names, although this user account did not sign the run.",
        affects_result=False,
    )

    def __init_subclass__(cls) -> None:
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]  # Overrides @dataclass's repr.

    def __repr__(self) -> str:
        values = {f.name: (getattr(self, f.name), f.default) for f in dataclasses.fields(self)}
        overrides = (f"{name}={x!r}" for name, (x, default) in values.items() if x != default)
        return f"{type(self).__name__}({', '.join(overrides)})"

    def __post_init__(self) -> None:
        _check_declarations(type(self))  # type: ignore[arg-type]
        for field in dataclasses.fields(self):
            value = _normalize_value(field, getattr(self, field.name))
            object.__setattr__(self, field.name, value)
            for item in value if isinstance(value, tuple) else (value,):
                if item is not None and (rule := _find_violated_constraint(item, field.metadata)):
                    raise UsageError(f"`{field.name}` must be {rule}, got {item!r}")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Returns an instance built from `values`. Keys that are not settings are ignored."""
        return cls(**{f.name: values[f.name] for f in dataclasses.fields(cls) if f.name in values})

    @classmethod
    def parse(cls, name: str, text: str) -> Any:
        """Parses `text` as a value of the setting `name`. Tuples are comma-separated."""
        hint = typing.get_type_hints(cls)[name]
        item_type, *other_types = typing.get_args(hint) or (hint,)
        if type(None) in other_types and not text:
            return None
        try:
            if typing.get_origin(hint) is tuple:
                return tuple(item_type(item.strip()) for item in text.split(",") if text.strip())
            return _BOOLEANS[text.lower()] if item_type is bool else item_type(text)
        except (ValueError, KeyError):
            expected = {int: "integers", float: "numbers", bool: "true or false"}[item_type]
            raise UsageError(f"`{name}` takes {expected}, got {text!r}") from None

    @classmethod
    def class_name(cls) -> str | None:
        """Returns package.module:name for a user's subclass, or None for a built-in class."""
        package = cls.__module__.partition(".")[0]
        is_builtin = package == "mcvae" or hasattr(sys.modules.get(package), "PART_OF_MCVAE")
        return None if is_builtin else f"{cls.__module__}:{cls.__qualname__}"

    def resolved(self) -> dict[str, Any]:
        """Returns every setting, with the defaults that depend on other settings filled in."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def identity(self) -> dict[str, Any]:
        """Returns the entries of `resolved` that affect the result."""
        resolved, fields = self.without_paths(self.resolved()), dataclasses.fields(self)
        return {f.name: resolved[f.name] for f in fields if f.metadata.get("affects_result", True)}

    @classmethod
    def paths(cls, values: Mapping[str, Any]) -> list[str]:
        """Returns the names of the settings in `values` that name a file or directory."""
        fields = (field for field in dataclasses.fields(cls) if field.metadata.get("is_path"))
        return [f.name for f in fields if (x := values.get(f.name)) and f.metadata["is_path"](x)]

    @classmethod
    def without_paths(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `values` with every path replaced by the same placeholder."""
        return {**values, **dict.fromkeys(cls.paths(values), "(a path)")}

    def length(self) -> dict[str, int]:
        """Returns the name and value of the setting for the run's length, if there is one."""
        return {}

    def is_extendable(self) -> bool:
        """Returns whether this run is a prefix of a longer run with the same other settings."""
        return False


def with_defaults[Class: type](**defaults: Any) -> Callable[[Class], Class]:
    """Makes a subclass of `Settings` a frozen dataclass.

    Args:
        **defaults: New defaults for inherited settings.

    Returns:
        A class decorator.
    """

    def decorate(cls: Any) -> Any:
        inherited = {field.name: field for field in dataclasses.fields(cls)}
        cls.__annotations__ = inspect.get_annotations(cls)
        for name, default in defaults.items():
            if name not in inherited:
                raise UsageTypeError(f"{cls.__name__} inherits no setting {name!r}")
            field = inherited[name]
            cls.__annotations__[name] = field.type
            default = _normalize_value(field, default)
            setattr(cls, name, dataclasses.field(default=default, metadata=field.metadata))
        return dataclasses.dataclass(frozen=True)(cls)

    return decorate


def resolve_name(name: str, value: str, builtins: Mapping[str, Any]) -> Any:
    """Returns `builtins[value]`, or else imports `value`. `name` is the setting, for errors."""
    if value in builtins:
        return builtins[value]
    module, _, attribute = value.partition(":")
    if not CODE_NAME.fullmatch(value):
        alternatives = f" or one of {', '.join(builtins)}" if builtins else ""
        raise UsageError(f"`{name}` must be package.module:name{alternatives}; got {value!r}")
    try:
        imported_module = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The module exists, but one of its imports failed.
        raise UsageError(f"cannot load `{name}={value}`: no module named {module!r}") from None
    try:
        return functools.reduce(getattr, attribute.split("."), imported_module)
    except AttributeError as error:
        raise UsageError(f"cannot load `{name}={value}`: {error}") from error


def resolve_function(
    config: Settings, name: str, options_name: str, parameters: Sequence[str]
) -> Callable[..., Any]:
    """Imports the function that setting `name` names, and binds the keywords in `options_name`.

    It must accept the positional `parameters`. A saved run may supply the setting, so functions
    of the standard library are rejected.
    """
    function = resolve_name(name, value := getattr(config, name), {})
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    if not callable(function) or (package in sys.stdlib_module_names and package != "__main__"):
        raise UsageError(f"`{name}={value}` must be a function or class of your own")
    options = parse_keywords(options_name, getattr(config, options_name))
    try:
        inspect.signature(function).bind(*parameters, **options)
    except TypeError as error:
        raise UsageError(
            f"`{name}={value}` must take ({', '.join(parameters)}), and `{options_name}`: {error}"
        ) from None
    return functools.partial(function, **options)


def parse_keywords(name: str, texts: Sequence[str]) -> dict[str, Any]:
    """Parses the name=value `texts` of setting `name` as case-insensitive JSON, or else as text."""
    keywords = {}
    for text in texts:
        key, separator, value = (part.strip() for part in text.partition("="))
        if not (separator and key.isidentifier()):
            raise UsageError(f"`{name}` takes name=value, got {text!r}")
        try:
            keywords[key] = json.loads(value if '"' in value else value.lower())
        except ValueError:
            keywords[key] = value
    return keywords


def _convert_numpy(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _normalize_value(field: dataclasses.Field[Any], value: Any) -> Any:
    """Converts `value` to the string, number or tuple that config.json stores for `field`."""
    is_path = field.metadata.get("is_path") and typing.get_origin(field.type) is not tuple
    if is_path and not isinstance(value, str | os.PathLike | None):
        raise UsageTypeError(
            f"`{field.name}` must be a name or a path, got {type(value).__name__}; pass data in "
            "memory as train(config, workdir, data=...)"
        )
    value = _convert_numpy(value)
    if typing.get_origin(field.type) is tuple:
        if isinstance(value, Mapping):
            return tuple(f"{name}={json.dumps(_convert_numpy(x))}" for name, x in value.items())
        items = (value,) if isinstance(value, str | int | float) else value
        return tuple(map(_convert_numpy, items))
    if isinstance(value, list):
        return tuple(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value):
        text = f"{value.__module__}:{getattr(value, '__qualname__', '<unnamed>')}"
        if "<" in text:
            raise UsageError(
                f"`{field.name}` must be defined at the top level of a module, so that "
                f"config.json can name it; got {text}"
            )
        return text
    return value


@functools.cache
def _check_declarations(cls: type[Settings]) -> None:
    """Raises `UsageTypeError` if `cls` has an attribute that @dataclass would silently ignore."""
    fields = {field.name for field in dataclasses.fields(cls)}
    for owner in cls.__mro__[: cls.__mro__.index(Settings)]:
        hints = inspect.get_annotations(owner)
        declared = hints if "__dataclass_fields__" in vars(owner) else {}
        annotated = {name for name, hint in hints.items() if "ClassVar" not in str(hint)}
        if ignored := sorted((fields | annotated).intersection(vars(owner)) - set(declared)):
            raise UsageTypeError(
                f"{owner.__name__}.{ignored[0]} would be ignored; annotate it, and decorate the "
                "class with @mcvae.runs.with_defaults()"
            )


def _find_violated_constraint(value: Any, constraints: Mapping[str, Any]) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return "finite"
    if (choices := constraints.get("choices")) is not None and value not in choices:
        return f"one of {', '.join(choices)}"
    if (bound := constraints.get("least")) is not None and value < bound:
        return f"at least {bound}"
    if (bound := constraints.get("above")) is not None and value <= bound:
        return f"above {bound}"
    if (bound := constraints.get("below")) is not None and value >= bound:
        return f"below {bound}"
    if (bound := constraints.get("most")) is not None and value > bound:
        return f"at most {bound:,}"
    return None
