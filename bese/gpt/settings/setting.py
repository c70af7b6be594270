"""Declare a run's setting, convert it from text, and check it."""

import math
import os
from dataclasses import Field, field
from typing import Any

from bese.errors import InputError


def setting(
    default: Any, meaning: str, *, least: float = 0, below: float = math.inf, choices: tuple = ()
) -> Any:
    """Declare a dataclass field. A number must lie from `least` up to `below`, or be one of `choices`."""
    metadata = {"meaning": meaning, "least": least, "below": below, "choices": choices}
    return field(default=default, metadata=metadata)


def convert_setting(spec: Field, value: Any) -> Any:
    """Convert what plainly means a value of the setting's type, and leave the rest for `check_setting`."""
    kind: Any = spec.type
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if kind is bool or spec.metadata["choices"] == ("auto", "0", "1"):
        flag = {"1": True, "true": True, "0": False, "false": False}.get(str(value).strip().lower())
        if flag is not None:
            return kind(int(flag))
    if isinstance(value, str) and value.strip().lower() in spec.metadata["choices"]:
        return value.strip().lower()
    try:
        converts = isinstance(value, str) or (kind, type(value)) == (float, int)
        return kind(value) if converts and kind is not bool else value
    except ValueError:
        return value


def check_setting(spec: Field, value: Any) -> None:
    kind: Any = spec.type
    limits = spec.metadata
    if type(value) is not kind:
        wanted = {bool: "0 or 1", int: "a whole number", float: "a number", str: "text"}[kind]
    elif limits["choices"] and value not in limits["choices"]:
        wanted = f"one of {', '.join(map(str, limits['choices']))}"
    elif kind in (int, float) and not limits["least"] <= value < limits["below"]:
        wanted = f"at least {limits['least']} and "
        wanted += "finite" if limits["below"] == math.inf else f"below {limits['below']}"
    else:
        return
    raise InputError(f"{spec.name.upper()}={value!r} is not allowed. It must be {wanted}.")
