"""The submitted weights: quantized row by row, then compressed."""

import io
import lzma
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bese.errors import InputError
from bese.formats.files import check_version, read_file
from bese.gpt.config import Config

ARTIFACT_FORMAT = "bese-artifact"
ARTIFACT_VERSION = 1
SMALLEST_STEP = 1 / 127  # the challenge's floor: rows of small weights use few levels, and so compress well
XZ_MAGIC = b"\xfd7zXZ\0"
# A weight says nothing of its neighbour, so LZMA gets no context bits and does little searching.
LZMA_FILTER = {"id": lzma.FILTER_LZMA2, "lc": 0, "lp": 0, "pb": 0, "dict_size": 4096, "mf": lzma.MF_BT4}


def compressor_name(config: Config) -> str:
    if config.compressor == "auto":
        return "zlib" if config.quant_bits == 8 else "lzma"
    return config.compressor


def codec_name(config: Config) -> str:
    return f"int{config.quant_bits}+{compressor_name(config)}"


def artifact_name(config: Config) -> str:
    return f"final_model.int{config.quant_bits}.ptz"


def quantize_rows(matrix: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Return int8 levels and one fp16 step a row, whose product is within half a step of the matrix."""
    top = 2 ** (bits - 1) - 1
    steps = (matrix.abs().amax(dim=1, keepdim=True) / top).clamp(min=SMALLEST_STEP).half()
    return (matrix / steps.float()).round().clamp(-top, top).to(torch.int8), steps


def store_tensor(name: str, tensor: Tensor, config: Config) -> tuple[Tensor, ...]:
    """Return (levels, steps) for a large matrix, and (values,) for anything else."""
    if not name.endswith(".weight"):
        return (tensor.clone(),)  # gains and scales are few, and every activation passes through them
    if tensor.numel() <= config.keep_float_max_numel:
        return (tensor.half(),)
    # The embedding and the head suffer most from rounding, so they always get 8 bits.
    return quantize_rows(tensor, config.quant_bits if name.startswith("blocks.") else 8)


def compress_payload(payload: bytes, config: Config) -> bytes:
    if compressor_name(config) == "zlib":
        return zlib.compress(payload, 9)
    return lzma.compress(payload, filters=[LZMA_FILTER])


def pack_artifact(weights: dict[str, Tensor], config: Config) -> bytes:
    tensors = {name: store_tensor(name, tensor.cpu(), config) for name, tensor in weights.items()}
    payload = io.BytesIO()
    torch.save({"format": ARTIFACT_FORMAT, "version": ARTIFACT_VERSION, "tensors": tensors}, payload)
    return compress_payload(payload.getvalue(), config)


def load_artifact(path: Path) -> dict[str, Tensor]:
    """Return the float32 weights that an artifact stands for."""
    content = read_file(path, "model")
    try:
        payload = lzma.decompress(content) if content.startswith(XZ_MAGIC) else zlib.decompress(content)
        stored = load_tensor_record(payload, ARTIFACT_FORMAT, ARTIFACT_VERSION)["tensors"]
    except (ValueError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path}: damaged model: {error}. Copy it or train it again.") from None
    return {name: values.float() * (steps[0] if steps else 1) for name, (values, *steps) in stored.items()}


def load_tensor_record(payload: bytes, expected_format: str, newest_version: int) -> dict[str, Any]:
    """Undo `torch.save` without running any code from the file. Raises ValueError with the cause."""
    try:
        record = torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True)
    except Exception:  # torch raises many unrelated types on damaged input
        raise ValueError("it is cut short, or holds more than tensors") from None
    if not isinstance(record, dict) or record.get("format") != expected_format:
        raise ValueError("another program wrote it")
    check_version(record, newest_version)
    return record
