"""Turn trained weights into the artifact that a record ships. Read `quantize` first.

Each weight becomes a small integer, its code, times a step that its row shares. A parameter's declared role
decides its bits and its share of the budget.
"""

import io
import json
import lzma
import math
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bese.errors import InputError
from bese.formats.files import check_version, read_file
from bese.formats.run import SIZE_CAP_BYTES
from bese.gpt.config import Config
from bese.gpt.model import HookPoint, LanguageModel, Role

CHALLENGE_STEP = 1 / 127  # The challenge has no finer step, so small weights use few codes and compress well.
SMALLEST_STEP = 2**-24  # This is fp16's smallest positive number.
ATTENTION_STEP = 13 / 11.5  # As in the record, attention's step is this many times an MLP's.
FINEST, COARSEST = -12.0, 6.0  # These bound the coarseness, which is log2(step / the row's RMS).


class StoredTensor(NamedTuple):
    """A matrix as int8 codes with one fp16 step for each row, or any tensor as floats with no steps."""

    values: Tensor
    steps: Tensor | None = None

    def weights(self) -> Tensor:
        return self.values.float() * (1 if self.steps is None else self.steps)


def compressor_name(config: Config) -> str:
    if config.compressor == "auto":
        return "zlib" if config.quant_bits == 8 else "lzma"
    return config.compressor


def codec_name(config: Config) -> str:
    return f"int{config.quant_bits}+{compressor_name(config)}"


def artifact_budget(config: Config, code_bytes: int) -> int:
    """Return the bytes that the artifact is to fill, or 0 if it has no budget."""
    return max(1, SIZE_CAP_BYTES - code_bytes) if config.artifact_bytes < 0 else config.artifact_bytes


def on_coarse_grid(values: Tensor) -> Tensor:
    """Round up to one of eight values in each doubling, so that the rows' steps compress well."""
    return ((8 * values.log2()).ceil() / 8).exp2()


class MatrixGroup:
    """Matrices of one shape and role are quantized as one stack."""

    def __init__(self, matrices: list[Tensor], role: Role, hessians: list[Tensor], config: Config) -> None:
        self.matrices = torch.stack(matrices).float()
        self.feedback = error_feedback(torch.stack(hessians)) if hessians else None
        # The embedding and the head suffer most from rounding, so they have settings of their own.
        in_block = role in (Role.ATTENTION, Role.MLP)
        self.top = 2 ** ((config.quant_bits if in_block else config.embed_bits) - 1) - 1
        self.widest_steps = self.matrices.abs().amax(2, keepdim=True) / self.top  # These clip no weight.
        share = {Role.ATTENTION: ATTENTION_STEP, Role.MLP: 1}.get(role, config.embed_step)
        self.unit_steps = share * on_coarse_grid(self.matrices.square().mean(2, keepdim=True).sqrt())
        self.finest_steps = self._steps_of_least_error()

    def quantize(self, coarseness: float | None) -> list[StoredTensor]:
        """Round in steps of `2 ** coarseness` times each row's RMS, or with None as the challenge does."""
        if coarseness is None:
            steps = self.widest_steps.clamp(min=CHALLENGE_STEP).half()
        else:
            steps = (2**coarseness * self.unit_steps).maximum(self.finest_steps).half()
        values = self.matrices / steps
        if self.feedback:
            codes = round_with_feedback(values, self.top, self.feedback)
        else:
            codes = values.round().clamp(-self.top, self.top)
        return list(map(StoredTensor, codes.to(torch.int8).contiguous().cpu(), steps.cpu()))

    def _steps_of_least_error(self) -> Tensor:
        """Return the steps below which clipping a row's largest weights costs more than it gains."""
        widest = on_coarse_grid(self.widest_steps).clamp(min=2 * SMALLEST_STEP)
        trials = torch.stack([widest * 2 ** (-eighths / 8) for eighths in range(8)])
        errors = [
            ((self.matrices / steps).round().clamp(-self.top, self.top) * steps - self.matrices).norm(dim=2)
            for steps in trials
        ]
        return trials.take_along_dim(torch.stack(errors).argmin(0)[None, ..., None], dim=0)[0]


@torch.no_grad()
def quantize(
    weights: dict[str, Tensor],
    roles: dict[str, Role],
    config: Config,
    hessians: dict[str, Tensor] | None = None,
    budget: int = 0,
) -> dict[str, StoredTensor]:
    """Quantize a model's weights: by GPTQ where a matrix has a Hessian, and to the nearest code elsewhere.

    With a `budget`, the steps are the finest for which `pack_artifact` gives at most that many bytes.
    """
    hessians = hessians or {}
    floats, alike = {}, defaultdict(list)
    for name, tensor in weights.items():
        if is_quantized(tensor, roles[name], config):
            alike[tensor.shape, roles[name], name in hessians].append(name)
        else:  # Every activation passes through the gains and scales, so they stay fp32 unless bytes count.
            precise = roles[name] is Role.CONTROL and not budget
            floats[name] = StoredTensor(tensor.to("cpu", torch.float32 if precise else torch.half, copy=True))
    groups = [
        MatrixGroup(
            [weights[name] for name in names], role, [hessians[name] for name in names if calibrated], config
        )
        for (_, role, calibrated), names in alike.items()
    ]

    def quantize_all(coarseness: float | None) -> dict[str, StoredTensor]:
        tensors = dict(floats)
        for names, group in zip(alike.values(), groups, strict=True):
            tensors.update(zip(names, group.quantize(coarseness), strict=True))
        return tensors

    if not budget:
        return quantize_all(None)
    count = sum(group.matrices.numel() for group in groups)
    return fit_budget(quantize_all, compressor_name(config), budget, count)


def is_quantized(tensor: Tensor, role: Role, config: Config) -> bool:
    return role is not Role.CONTROL and tensor.numel() > config.keep_float_max_numel


def count_codes(model: LanguageModel, budget: int) -> tuple[int, int]:
    """Return how many weights become codes, and the bytes of the others. Refuse a budget below those."""
    roles, weights = model.roles(), model.stored_weights()
    codes = sum(
        part.numel() for name, part in weights.items() if is_quantized(part, roles[name], model.config)
    )
    float_bytes = 2 * (model.count_parameters() - codes)
    if budget < float_bytes:
        raise InputError(
            f"ARTIFACT_BYTES leaves {budget:,} bytes, and the weights that stay floats take {float_bytes:,}. "
            "Raise it, or lower KEEP_FLOAT_MAX_NUMEL."
        )
    return codes, float_bytes


def fit_budget(
    quantize_all: Callable[[float], dict[str, StoredTensor]], compressor: str, budget: int, count: int
) -> dict[str, StoredTensor]:
    """Search for the coarseness at which `count` codes fill the budget. Every trial is really packed.

    Twice the step saves one bit a code, which gives the first guesses. Bisection takes over if they miss.
    """
    slack = min(budget / 400, 4096)
    too_fine, fits = FINEST, COARSEST  # The answer lies between these two.
    best, best_size = None, 0
    guess = 2.05 - 8 * budget / max(1, count)  # This would be right for Gaussian weights.
    for trial in range(24):
        coarseness = guess if trial < 8 and too_fine < guess < fits else (too_fine + fits) / 2
        if guess <= FINEST and too_fine == FINEST:  # The budget may be more than the bits can fill.
            coarseness = FINEST
        tensors = quantize_all(coarseness)
        size = len(pack_artifact(tensors, compressor))
        if size > budget:
            too_fine = coarseness
        else:
            fits = coarseness
            if size == best_size < budget - 1000:  # The bits allow no more. Nearer sizes can tie by chance.
                break
            if size > best_size:
                best, best_size = tensors, size
            if size >= budget - slack:
                break
        guess = coarseness + (size - budget + slack / 2) * 8 / max(1, count)
    if best is None:
        raise InputError(
            f"the weights take {size:,} bytes even with the coarsest steps, and the budget is {budget:,}. "
            "Raise ARTIFACT_BYTES, or lower KEEP_FLOAT_MAX_NUMEL."
        )
    return best


# ---- GPTQ (Frantar et al., 2022): round a matrix so that its outputs on real inputs change little ----
# The columns are rounded one at a time, and each one's error is made up for in the columns that are still to
# come. The Hessian `H = X^T X` of the matrix's inputs `X` says which columns can stand in for which.

GPTQ_BLOCK_COLUMNS = 128
GPTQ_DAMPING = 0.01  # Adding this share of the mean diagonal keeps a Hessian invertible.


class ErrorFeedback(NamedTuple):
    """GPTQ needs only this much of a stack of Hessians."""

    # (matrices, columns). The columns with the largest inputs are rounded first.
    order: Tensor
    # (matrices, columns, columns). Row j says how much of column j's error each later column takes.
    shares: Tensor


@torch.no_grad()
def collect_hessians(
    model: LanguageModel, batches: Iterable[Tensor], seconds: float = math.inf
) -> tuple[dict[str, Tensor], int]:
    """Return `X^T X` for each matrix, summed over the batches of ids, and the number of tokens read.

    A looped layer adds the inputs of all its visits.
    After the first batch, another is read only if it is likely to end within `seconds`.
    """
    hessians: dict[str, Tensor] = {}

    def add_inputs(point: HookPoint, inputs: Tensor, outputs: Tensor) -> Tensor:
        if point.matrix:
            rows = inputs.flatten(0, -2).float()
            hessians[point.matrix] = rows.T @ rows + hessians.get(point.matrix, 0)
        return outputs

    started, tokens = time.perf_counter(), 0
    with model.hooked(add_inputs):
        for done, ids in enumerate(batches, 1):
            model.logits(ids)[0, 0, 0].item()  # Reading a value waits for a GPU, so the clock is true.
            tokens += ids.numel()
            if (time.perf_counter() - started) * (done + 1) / done > seconds:
                break
    return hessians, tokens


def error_feedback(hessians: Tensor) -> ErrorFeedback:
    """Factor a stack of Hessians. The result does not depend on the steps, so one serves a whole search."""
    orders, shares = [], []
    for hessian in hessians:
        order = hessian.diagonal().argsort(descending=True, stable=True)
        damped = hessian[order][:, order].double()
        damped.diagonal().add_(GPTQ_DAMPING * damped.diagonal().mean() + 1e-30)
        factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True)
        orders.append(order)
        shares.append((factor / factor.diagonal()[:, None]).float())
    return ErrorFeedback(torch.stack(orders), torch.stack(shares))


def round_with_feedback(values: Tensor, top: int, feedback: ErrorFeedback) -> Tensor:
    """Round (matrices, rows, columns), given in steps, to whole numbers from -top to top.

    Matrices of one shape are rounded together, because a GPU's time here goes by the number of calls.
    """
    order, shares = feedback
    columns = values.mT.take_along_dim(order[:, :, None], dim=1).contiguous()
    codes = torch.empty_like(columns)
    for start in range(0, order.size(1), GPTQ_BLOCK_COLUMNS):
        stop = min(start + GPTQ_BLOCK_COLUMNS, order.size(1))
        for j in range(start, stop):
            codes[:, j] = columns[:, j].round().clamp(-top, top)
            columns[:, j] -= codes[:, j]  # From here on, the column holds its rounding error.
            columns[:, j + 1 : stop].addcmul_(shares[:, j, j + 1 : stop, None], columns[:, j, None], value=-1)
        # The columns after the block take all of its errors in one product.
        columns[:, stop:] -= shares[:, start:stop, stop:].mT @ columns[:, start:stop]
    return codes.take_along_dim(order.argsort()[:, :, None], dim=1).mT


# ---- The artifact. docs/scoring.md gives its layout. ----
# An index and the raw arrays go through zlib or LZMA. With COMPRESSOR=ans, the matrices' codes go through an
# entropy coder instead, since they are close to independent and only their histogram is worth modelling.

ARTIFACT_FORMAT = "bese-artifact"
ARTIFACT_VERSION = 2
MAX_ARTIFACT_WEIGHTS = 1 << 30  # A damaged index must not ask for all of the memory.
XZ_MAGIC = b"\xfd7zXZ\0"
# A weight says nothing of its neighbour, so LZMA gets no context bits and does little searching.
LZMA_FILTER = {"id": lzma.FILTER_LZMA2, "lc": 0, "lp": 0, "pb": 0, "dict_size": 4096, "mf": lzma.MF_BT4}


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
    """Undo `pack_artifact`. `read_artifact` turns the errors of a damaged file into an InputError."""
    stream = lzma.LZMADecompressor() if content.startswith(XZ_MAGIC) else zlib.decompressobj()
    payload, words = stream.decompress(content, 5 * MAX_ARTIFACT_WEIGHTS), stream.unused_data
    if not stream.eof:
        raise ValueError("it is cut short")
    if not payload.startswith(b"{"):
        raise ValueError("it has no index. If bese 0.1 wrote it, only an installed bese reads it")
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


def read_artifact(
    path: Path, unpack: Callable[[bytes], dict[str, StoredTensor]] = unpack_artifact
) -> dict[str, Tensor]:
    """Return the float32 weights that an artifact stands for."""
    content = read_file(path, "model")
    try:
        return {name: stored.weights() for name, stored in unpack(content).items()}
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path}: damaged model: {error}. Copy it or train it again.") from None
