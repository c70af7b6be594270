"""A byte table says how many bytes of text each token stands for. Bits per byte divides by their sum."""

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bese.errors import InputError
from bese.formats.files import read_file

BYTE_TABLE_VERSION = 1
MAX_TOKEN_BYTES = 2**31 - 1
SENTENCEPIECE_SPACE = "\u2581"
CASEOPS_MARKERS = ("\ue001", "\ue002", "\ue003", "\ue004")


@dataclass(frozen=True, eq=False)
class ByteTable:
    """These are the challenge's three arrays, with an entry for each id.

    A token counts `base_bytes`, plus one if it `has_leading_space` and the token before it is no boundary.
    """

    base_bytes: np.ndarray  # int32
    has_leading_space: np.ndarray  # bool
    is_boundary_token: np.ndarray  # bool

    @classmethod
    def from_lengths(cls, lengths: Any, control_ids: Any) -> "ByteTable":
        """Return the table of a tokenizer whose tokens count the same in every context."""
        base_bytes = np.asarray(lengths, np.int32)
        is_boundary = np.zeros(len(base_bytes), bool)
        is_boundary[list(control_ids)] = True
        return cls(base_bytes, np.zeros_like(is_boundary), is_boundary)

    @classmethod
    def from_sentencepiece(cls, model: Any, *, as_challenge: bool = False) -> "ByteTable":
        """Return the challenge's table for a `SentencePieceProcessor`, with one flaw mended.

        Its script counts a space within a piece as the three bytes of U+2581. `as_challenge` keeps that.
        """
        size = model.vocab_size()
        table = cls(np.zeros(size, np.int32), np.zeros(size, bool), np.zeros(size, bool))
        for token in range(size):
            if model.is_control(token) or model.is_unknown(token) or model.is_unused(token):
                table.is_boundary_token[token] = True
            elif model.is_byte(token):
                table.base_bytes[token] = 1
            else:
                piece = model.id_to_piece(token)
                table.has_leading_space[token] = piece.startswith(SENTENCEPIECE_SPACE)
                rest = piece.removeprefix(SENTENCEPIECE_SPACE)
                table.base_bytes[token] = len(
                    (rest if as_challenge else rest.replace(SENTENCEPIECE_SPACE, " ")).encode()
                )
        return table

    @property
    def vocab_size(self) -> int:
        return len(self.base_bytes)

    def target_bytes(self, previous: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the bytes that each target counts, given the token before it."""
        spaces = self.has_leading_space[targets] & ~self.is_boundary_token[previous]
        return self.base_bytes[targets].astype(np.int64) + spaces

    def to_npz(self, tokenizer_kind: str, source_model_name: str) -> bytes:
        """Serialize in the layout that entrants ship. The same table always gives the same bytes."""
        arrays = {
            "format_version": np.int32(BYTE_TABLE_VERSION),
            "vocab_size": np.int32(self.vocab_size),
            "tokenizer_kind": np.str_(tokenizer_kind),
            "source_model_name": np.str_(source_model_name),
            **vars(self),
        }
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for name, array in arrays.items():
                # Fingerprints hash these bytes, so they must never change. A bare ZipInfo has a fixed date.
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:
                    np.save(member, array, allow_pickle=False)
        return content.getvalue()


def load_byte_table(path: Path) -> ByteTable:
    content = read_file(path, "byte table")
    try:
        if not content.startswith(b"PK"):
            raise ValueError("it is not an .npz file")
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return table_from_arrays(arrays)
    except Exception as error:  # zipfile and NumPy raise a dozen unrelated types on damaged input.
        raise InputError(f"{path}: damaged byte table: {error}. Copy or export it again.") from None


def table_from_arrays(arrays: Any) -> ByteTable:
    if "format_version" in arrays and arrays["format_version"].item() != BYTE_TABLE_VERSION:
        raise ValueError(f"its format version is {arrays['format_version']}, not {BYTE_TABLE_VERSION}")
    base_bytes, leading, boundary = columns = [
        arrays[name] for name in ("base_bytes", "has_leading_space", "is_boundary_token")
    ]
    if any(column.shape != (base_bytes.size,) or column.dtype.kind not in "biu" for column in columns):
        raise ValueError("its three arrays must be flat, of equal length, and hold integers or booleans")
    if base_bytes.size == 0 or base_bytes.min() < 0 or int(base_bytes.max()) > MAX_TOKEN_BYTES:
        raise ValueError(f"base_bytes must hold counts from 0 to {MAX_TOKEN_BYTES:,}")
    return ByteTable(base_bytes.astype(np.int32), leading.astype(bool), boundary.astype(bool))
