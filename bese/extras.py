"""Import an optional dependency, or say how to install it."""

import importlib
from types import ModuleType

from bese.errors import InputError


def require(module: str, *, extra: str) -> ModuleType:
    """Import `module`, or say in one line which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"this needs {error.name}. Install it with: pip install 'bese[{extra}]'") from None
