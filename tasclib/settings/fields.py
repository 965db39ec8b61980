"""Declare groups of settings, and validate their values with pydantic."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, cast, dataclass_transform, get_type_hints

from tasclib.errors import InputError, make_unknown_name_error

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_TYPE_DESCRIPTIONS = {int: "a whole number", float: "a number", bool: "True or False", str: "text"}


def between(default: float, low: float, high: float = math.inf) -> Any:
    """Declare a number from `low` to `high`, both included."""
    return field(default=default, metadata={"ge": low, "le": high})


def one_of(*choices: str) -> Any:
    """Declare a string from `choices`. The first is the default."""
    return field(default=choices[0], metadata={"choices": choices})


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class Parameters:
    """A group of settings. Each subclass becomes a frozen dataclass::

        class Settings(Parameters):
            quantile: float = between(0.5, 0, 1)

    A setting has a default, and is an `int`, `float`, `bool` or `str`.
    """

    def __init_subclass__(cls) -> None:
        for name in cls.__dataclass_fields__.keys() & vars(cls).keys() - cls.__annotations__.keys():
            raise InputError(f"{cls.__name__}.{name} needs a type annotation to replace the inherited default")
        dataclass(frozen=True, kw_only=True)(cls)

    def check(self) -> None:
        """Raise `InputError` for a combination of values that is invalid. Subclasses override this."""


class Field(NamedTuple):
    """One setting's declaration. `constraints` is the metadata of `between` or `one_of`."""

    type: type
    default: Any
    constraints: Mapping[str, Any] = {}


def get_fields(group: type[Parameters]) -> dict[str, Field]:
    """Return the settings that `group` declares or inherits, by name."""
    return _read_fields(cast(type, group))


@cache
def _read_fields(group: type) -> dict[str, Field]:
    types = get_type_hints(group)
    for spec in fields(group):
        if types[spec.name] not in _TYPE_DESCRIPTIONS or spec.default is MISSING:
            raise InputError(f"The parameter {spec.name} needs a default, and the type int, float, bool or str")
    return {spec.name: Field(types[spec.name], types[spec.name](spec.default), spec.metadata) for spec in fields(group)}


def get_defaults(group: type[Parameters]) -> dict[str, Any]:
    """Return the default of each setting in `group`."""
    return {name: spec.default for name, spec in get_fields(group).items()}


def create_group(declarations: Mapping[str, Field], bases: Sequence[type[Parameters]] = ()) -> type[Parameters]:
    """Create a subclass of `bases` with the further settings `declarations`."""
    namespace = {name: field(default=spec.default, metadata=spec.constraints) for name, spec in declarations.items()}
    namespace["__annotations__"] = {name: spec.type for name, spec in declarations.items()}
    return type("FileParameters", tuple(bases) or (Parameters,), namespace | {"__module__": __name__})


def validate_field(group: type[Parameters], name: str, value: Any) -> Any:
    """Convert `value` to the type of the setting `name`, or raise an `InputError` that says what it accepts."""
    from pydantic import ValidationError  # imported on first use: reading records and `tasc --help` don't need it

    spec = get_fields(group)[name]
    if isinstance(value, Path):
        value = str(value)
    elif getattr(value, "ndim", None) == 0:  # a NumPy scalar
        value = value.item()
    is_number_as_text = spec.type is float and isinstance(value, str)  # YAML reads 1e-4 as text
    try:
        return _create_adapter(cast(type, group), name).validate_python(value, strict=not is_number_as_text)
    except ValidationError as error:
        match error.errors()[0]["type"]:
            case "literal_error":
                raise make_unknown_name_error(name, value, spec.constraints["choices"]) from None
            case "greater_than_equal" | "less_than_equal":
                message = f"{name}={value} is outside its range, {spec.constraints['ge']} to {spec.constraints['le']}"
            case "finite_number":
                message = f"{name} must be a finite number, not {value}"
            case _:
                message = f"{name} must be {_TYPE_DESCRIPTIONS[spec.type]}, not {value!r}"
        raise InputError(message) from None


@cache
def _create_adapter(group: type, name: str) -> TypeAdapter[Any]:
    import pydantic

    spec = get_fields(group)[name]
    if "choices" in spec.constraints:
        return pydantic.TypeAdapter(cast(Any, Literal)[spec.constraints["choices"]])
    annotation = pydantic.FiniteFloat if spec.type is float else spec.type
    round_inwards = {"ge": math.ceil, "le": math.floor} if spec.type is int else {"ge": float, "le": float}
    bounds: dict[str, Any] = {
        key: round_inwards[key](bound) for key, bound in spec.constraints.items() if math.isfinite(bound)
    }
    return pydantic.TypeAdapter(cast(Any, Annotated)[annotation, pydantic.Field(**bounds)])
