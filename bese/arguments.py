"""These functions check the types of public arguments, and raise an InputError that names a wrong one."""

import numbers
import os
from pathlib import Path
from types import UnionType

import numpy as np

from bese.errors import InputError


def check_type(name: str, value: object, kinds: type | UnionType, wanted: str) -> None:
    """`wanted` completes the sentence "Give ..."."""
    if not isinstance(value, kinds):
        raise InputError(f"{name} is {value!r:.60}. Give {wanted}.")


def check_flag(name: str, value: object) -> None:
    """Accept a truth value. Refuse text, because "no" would count as True."""
    check_type(name, value, numbers.Integral | np.bool_ | None, "True or False")


def as_path(name: str, value: str | os.PathLike) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise InputError(f"{name} is {value!r:.60}. Give a path.")
    return Path(text)
