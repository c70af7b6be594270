"""Write and read the artifact, which holds the quantized weights. docs/scoring.md gives the layout.

An index and the raw arrays go through zlib or LZMA. With COMPRESSOR=ans, the codes of the matrices go through
an entropy coder instead, since they are close to independent and only their histogram is worth modelling.
"""

import io
import json
import lzma
import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bese.errors import InputError
from bese.formats.files import check_version, read_file

ARTIFACT_FORMAT = "bese-artifact"
ARTIFACT_VERSION = 2
MAX_ARTIFACT_WEIGHTS = 1 << 30  # A damaged index must not ask for all of the memory.
XZ_MAGIC = b"\xfd7zXZ\0"
# A weight says nothing of its neighbour, so LZMA gets no context bits and does little searching.
LZMA_FILTER = {"id": lzma.FILTER_LZMA2, "lc": 0, "lp": 0, "pb": 0, "dict_size": 4096, "mf": lzma.MF_BT4}


class StoredTensor(NamedTuple):
    """A matrix as int8 codes with one fp16 step for each row, or any tensor as floats with no steps."""

    values: Tensor
    steps: Tensor | None = None

    def weights(self) -> Tensor:
        return self.values.float() * (1 if self.steps is None else self.steps)


def entropy_coding() -> Any:
    """Import constriction, which only the runs that use it need."""
    try:
        import constriction
    except ImportError:
        raise InputError(
            "this needs constriction. Install it with: pip install 'constriction~=0.5.0'"
        ) from None
    return constriction.stream


def code_histogram(symbols: np.ndarray) -> np.ndarray:
    """Return the square roots of the 256 counts as bytes. Rounding them costs no more than chance does."""
    roots = np.sqrt(torch.from_numpy(symbols).bincount(minlength=256).numpy())
    return np.ceil(roots * min(1, 254 / max(1, roots.max()))).astype(np.uint8)


def code_distribution(histogram: np.ndarray) -> Any:
    return entropy_coding().model.Categorical(histogram.astype(np.float64) ** 2, perfect=False)


def pack_artifact(tensors: dict[str, StoredTensor], compressor: str) -> bytes:
    """Return the file's bytes. `compressor` is "zlib", "lzma" or "ans"."""
    if compressor not in ("zlib", "lzma", "ans"):
        raise InputError(f"{compressor!r} is no compressor. Give zlib, lzma or ans.")
    coder = entropy_coding().stack.AnsCoder() if compressor == "ans" else None
    index, arrays = [], []
    for name, (values, steps) in reversed(tensors.items()):  # ANS decodes in reverse order.
        array = values.cpu().numpy()
        kind = "ans" if coder and steps is not None else array.dtype.name
        if coder and steps is not None:
            symbols = array.reshape(-1).view(np.uint8)
            array = code_histogram(symbols)
            coder.encode_reverse(symbols.astype(np.int32), code_distribution(array))
        index.append([name, kind, list(values.shape)])
        arrays.append(array.tobytes() + (b"" if steps is None else steps.cpu().numpy().tobytes()))
    words = coder.get_compressed().tobytes() if coder else b""
    head = {
        "format": ARTIFACT_FORMAT,
        "version": ARTIFACT_VERSION,
        "crc32": zlib.crc32(words),
        "tensors": index[::-1],
    }
    plain = json.dumps(head, separators=(",", ":")).encode() + b"\n" + b"".join(arrays[::-1])
    if compressor == "zlib":
        return zlib.compress(plain, 9)
    return lzma.compress(plain, filters=[LZMA_FILTER]) + words


def unpack_artifact(content: bytes) -> dict[str, StoredTensor]:
    """Undo `pack_artifact`. `load_artifact` turns the errors of a damaged file into an InputError."""
    stream = lzma.LZMADecompressor() if content.startswith(XZ_MAGIC) else zlib.decompressobj()
    payload, words = stream.decompress(content, 5 * MAX_ARTIFACT_WEIGHTS), stream.unused_data
    if not stream.eof:
        raise ValueError("it is cut short")
    if not payload.startswith(b"{"):  # Version 1 is `torch.save` of the same pairs.
        stored = load_tensor_record(payload, ARTIFACT_FORMAT, 1)["tensors"]
        return {name: StoredTensor(*parts) for name, parts in stored.items()}
    plain = io.BytesIO(payload)
    head = json.loads(plain.readline())
    check_version(head, ARTIFACT_VERSION)
    if zlib.crc32(words) != head["crc32"]:
        raise ValueError("its checksum is wrong")

    def read(kind: str, *shape: int) -> np.ndarray:
        size = math.prod(shape) * np.dtype(kind).itemsize
        return np.frombuffer(plain.read(size), kind).reshape(shape).copy()

    tensors, coder, count = {}, None, 0
    for name, kind, shape in head["tensors"]:
        count += math.prod(map(int, shape))
        if type(name) is not str or min(shape, default=0) < 0 or count > MAX_ARTIFACT_WEIGHTS:
            raise ValueError("its index is wrong, or has over 2**30 weights")
        if kind == "ans":
            coder = coder or entropy_coding().stack.AnsCoder(np.frombuffer(words, np.uint32))
            symbols = coder.decode(code_distribution(read("uint8", 256)), math.prod(shape))
            values = symbols.astype(np.int8).reshape(shape)
        else:
            values = read(kind, *shape)
        steps = torch.from_numpy(read("float16", shape[0], 1)) if values.dtype == np.int8 else None
        tensors[name] = StoredTensor(torch.from_numpy(values), steps)
    return tensors


def load_artifact(path: Path) -> dict[str, Tensor]:
    """Return the float32 weights that an artifact of any version stands for."""
    content = read_file(path, "model")
    try:
        return {name: stored.weights() for name, stored in unpack_artifact(content).items()}
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path}: damaged model: {error}. Copy it or train it again.") from None


def load_tensor_record(payload: bytes, expected_format: str, newest_version: int) -> dict[str, Any]:
    """Undo `torch.save` without running any code from the file, or raise ValueError with the cause."""
    try:
        record = torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True)
    except Exception:  # torch raises many unrelated types on damaged input.
        raise ValueError("it is cut short, or holds more than tensors") from None
    if not isinstance(record, dict) or record.get("format") != expected_format:
        raise ValueError("another program wrote it")
    check_version(record, newest_version)
    return record
