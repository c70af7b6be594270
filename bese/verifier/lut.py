"""Read an entrant's byte table from an .npz, .npy or .pt file. Nothing in the file is run."""

import io
import pickle
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from bese.errors import InputError
from bese.extras import require
from bese.formats.byte_table import ByteTable, table_from_arrays
from bese.formats.files import read_file

COLUMNS = ("base_bytes", "has_leading_space", "is_boundary_token")
FORMS = f"one array with each id's bytes, or the three arrays {', '.join(COLUMNS)}"


def load_lut(path: Path) -> ByteTable:
    content = read_file(path, "byte table")
    # torch writes a zip file whose first member is a pickle. Before version 1.6 it wrote the pickle alone.
    is_torch = content.startswith(b"\x80") or (content.startswith(b"PK") and b"/data.pkl" in content[:400])
    torch = require("torch", extra="gpt") if is_torch else None
    try:
        stored = _load_tensors(torch, content) if torch else _load_arrays(content)
        return table_from_arrays(_name_columns(stored))
    except Exception as error:  # zipfile, NumPy and torch raise a dozen unrelated types on damaged input.
        raise InputError(
            f"{path}: cannot use this byte table: {error}. Give an .npz, .npy or .pt file of {FORMS}."
        ) from None


def _load_arrays(content: bytes) -> Any:
    if not content.startswith((b"PK", b"\x93NUMPY")):
        raise ValueError("neither NumPy nor torch wrote it")
    stored = np.load(io.BytesIO(content), allow_pickle=False)
    if not isinstance(stored, np.ndarray):
        return dict(stored)
    return {name: stored[name] for name in stored.dtype.names} if stored.dtype.names else stored


def _load_tensors(torch: Any, content: bytes) -> Any:
    def as_array(value: Any) -> np.ndarray:
        if not isinstance(value, torch.Tensor):
            return np.asarray(value)
        if value.numel() > len(content):  # A view can repeat one stored number without end.
            raise ValueError("a tensor has more entries than the file has bytes")
        return value.detach().double().numpy()

    try:
        with warnings.catch_warnings(action="ignore"):
            stored = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # torch's own message advises loading the file unsafely.
        raise ValueError("it holds more than tensors, and reading that could run its code") from None
    if isinstance(stored, dict):
        return {str(name): as_array(value) for name, value in stored.items()}
    if isinstance(stored, tuple | list) and len(stored) == len(
        COLUMNS
    ):  # The challenge's script has them so.
        return np.stack([as_array(value) for value in stored])
    return as_array(stored)


def _name_columns(stored: Any) -> dict[str, np.ndarray]:
    """Return the three arrays by name. Byte counts alone mean that no token's count depends on context."""
    if isinstance(stored, dict):
        named = {name.lower().removesuffix("_lut"): array for name, array in stored.items()}
        arrays = [array for array in named.values() if array.ndim]
        if len(arrays) == 1 and named.keys().isdisjoint(COLUMNS[1:]):
            named |= _name_columns(arrays[0])
        if missing := [name for name in COLUMNS if name not in named]:
            raise ValueError(f"it has no {' or '.join(missing)}")
        return named | {name: _as_integers(named[name]) for name in COLUMNS}
    if stored.ndim == 2 and len(COLUMNS) in stored.shape:
        rows = _as_integers(stored if len(stored) == len(COLUMNS) else stored.T)
        if not np.isin(rows[1:], (0, 1)).all():
            raise ValueError("its second and third arrays must hold only 0 and 1")
        return dict(zip(COLUMNS, rows, strict=True))
    if stored.ndim != 1 or stored.dtype == bool:
        raise ValueError(f"it holds {stored.dtype} of shape {stored.shape}")
    counts = _as_integers(stored)
    return dict(zip(COLUMNS, (counts, np.zeros(len(counts), bool), counts == 0), strict=True))


def _as_integers(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "f":
        return array
    if not (np.isfinite(array) & (array == array.round())).all():
        raise ValueError("it holds numbers that are not whole")
    return array.astype(np.float64).clip(-1, 2**32).astype(np.int64)
