"""Two Triton kernels for Hopper GPUs, each wrapped as an operator that `torch.compile` leaves whole.

Both save trips to GPU memory. Their plain twins are in `Attention.heads` and `MLP.forward`, and checks.py
compares every gradient with those before a run relies on the kernels. To read the model, skip this file.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

try:
    import triton.language as tl
    from triton import jit
    from triton.language import constexpr
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:  # torch for CPUs comes without Triton, and never launches a kernel.
    jit = constexpr = staticmethod

NORM_EPS = torch.finfo(torch.float32).eps
HEAD_KERNEL_TOKENS = 32
MLP_TILE = 128, 256, 64  # rows, columns and depth


@jit
def heads_kernel(  # type: ignore[no-untyped-def]
    qkv, q, k, v, cos, sin, gain, d_qkv, d_gain, tokens, length,
    Q: constexpr, KV: constexpr, SIZE: constexpr, HALF: constexpr,
    BLOCK: constexpr, EPS: constexpr, BACKWARD: constexpr,
):  # fmt: skip
    """Split qkv (tokens, Q + 2 KV, SIZE) into q, k and v. Normalize and rotate q and k, and scale q.

    A program takes BLOCK tokens through all heads. In the backward pass q, k and v hold gradients, and the
    kernel fills d_qkv and its own row of d_gain (programs, Q). cos and sin are (length, HALF).
    """
    token = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    real = token < tokens
    dims = tl.arange(0, SIZE)
    # Dimension j rotates with j + HALF. The hints let the compiler load HALF neighbours at once.
    pair = tl.max_contiguous(tl.multiple_of(dims ^ HALF, HALF), HALF)[None, :]
    angle = token % length * HALF + tl.max_contiguous(tl.multiple_of(dims % HALF, HALF), HALF)[None, :]
    dim = dims[None, :]
    c = tl.where(dim < 2 * HALF, tl.load(cos + angle), 1.0)
    s = tl.load(sin + angle) * tl.where(dim < HALF, 1.0, tl.where(dim < 2 * HALF, -1.0, 0.0))
    for head in tl.static_range(Q + 2 * KV):
        at = (token * (Q + 2 * KV) + head) * SIZE
        if head < Q:
            part = q + (token * Q + head) * SIZE
        elif head < Q + KV:
            part = k + (token * KV + head - Q) * SIZE
        else:
            part = v + (token * KV + head - Q - KV) * SIZE
        if head < Q + KV:
            x = tl.load(qkv + at + dim, real, 0.0).to(tl.float32)
            shrink = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + EPS)
            scale = shrink
            if head < Q:
                scale *= tl.load(gain + head)
            if BACKWARD:
                back = c * tl.load(part + dim, real, 0.0) - s * tl.load(part + pair, real, 0.0)
                overlap = tl.sum(back * x, 1, keep_dims=True) * shrink
                tl.store(d_qkv + at + dim, scale * (back - x * (shrink * overlap / SIZE)), real)
                if head < Q:
                    tl.store(d_gain + tl.program_id(0) * Q + head, tl.sum(overlap))
            else:
                tl.store(part + dim, scale * (c * x + s * tl.load(qkv + at + pair, real, 0.0)), real)
        elif BACKWARD:
            tl.store(d_qkv + at + dim, tl.load(part + dim, real), real)
        else:
            tl.store(part + dim, tl.load(qkv + at + dim, real), real)


def _run_heads_kernel(inputs: tuple, parts: list[Tensor], d_qkv: Tensor | None) -> Tensor:
    qkv, cos, sin, gain = (tensor.contiguous() for tensor in inputs)
    rows, length, kv_heads, size = parts[1].shape
    d_gain = gain.new_empty(-(-rows * length // HEAD_KERNEL_TOKENS), len(gain))
    heads_kernel[(len(d_gain),)](
        qkv, *parts, cos, sin, gain, d_qkv, d_gain, rows * length, length,
        len(gain), kv_heads, size, cos.size(1), HEAD_KERNEL_TOKENS, NORM_EPS, d_qkv is not None,
    )  # fmt: skip
    return d_gain


def _new_heads(qkv: Tensor, cos: Tensor, sin: Tensor, gain: Tensor) -> list[Tensor]:
    rows, length, heads, size = qkv.shape
    kv_heads = (heads - gain.size(0)) // 2
    return [qkv.new_empty(rows, length, count, size) for count in (gain.size(0), kv_heads, kv_heads)]


@custom_op("bese::prepare_heads", mutates_args=())
def prepare_heads(qkv: Tensor, cos: Tensor, sin: Tensor, gain: Tensor) -> list[Tensor]:
    """Turn the projection (batch, time, all heads, head size) into the q, k and v that attention takes."""
    parts = _new_heads(qkv, cos, sin, gain)
    _run_heads_kernel((qkv, cos, sin, gain), parts, None)
    return parts


@custom_op("bese::heads_gradient", mutates_args=())
def heads_gradient(qkv: Tensor, cos: Tensor, sin: Tensor, gain: Tensor, parts: list[Tensor]) -> list[Tensor]:
    d_qkv = qkv.new_empty(qkv.shape)
    d_gain = _run_heads_kernel((qkv, cos, sin, gain), [part.contiguous() for part in parts], d_qkv)
    return [d_qkv, d_gain.sum(0)]


def _heads_backward(ctx: Any, parts: list[Tensor]) -> tuple:
    d_qkv, d_gain = heads_gradient(*ctx.saved_tensors, parts)
    return d_qkv, None, None, d_gain


prepare_heads.register_fake(_new_heads)
heads_gradient.register_fake(lambda qkv, cos, sin, gain, parts: [x.new_empty(x.shape) for x in (qkv, gain)])
prepare_heads.register_autograd(
    _heads_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


@jit
def mlp_kernel(  # type: ignore[no-untyped-def]
    x, w, squares, out, tiles, across, steps,
    ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr, PROGRAMS: constexpr,
    LEAK: constexpr, LAST_BIT: constexpr, BACKWARD: constexpr,
):  # fmt: skip
    """Compute z = x @ w.T tile by tile, and apply the activation before z ever reaches memory.

    The forward pass stores max(z, LEAK z) ** 2. The backward pass multiplies z by the activation's slope,
    which it recovers from those `squares`: the root gives its size, and their last bit holds the old sign.
    """
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
        top, left = tile // across * ROWS, tile % across * COLUMNS
        product = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(steps):
            product = tl.dot(x.load([top, step * DEPTH]), w.load([left, step * DEPTH]).T, product)
        # The tile is finished one half at a time, which leaves shared memory for the loads ahead.
        sides = product.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        for side in tl.static_range(2):
            z = sides[side]
            if BACKWARD:
                square = squares.load([top, left + side * (COLUMNS // 2)]).to(tl.float32)
                z *= 2 * tl.sqrt(square)
                if LEAK > 0:
                    z = tl.where(square.to(tl.int32, bitcast=True) & LAST_BIT != 0, -LEAK * z, z)
            else:
                mark = tl.where(z < 0, LAST_BIT, 0)
                z = tl.maximum(z, LEAK * z)
                z *= z
                if LEAK > 0:  # Round to the nearest number whose last bit is the mark.
                    rounded = (z.to(tl.int32, bitcast=True) + LAST_BIT - mark) & (-2 * LAST_BIT)
                    z = (rounded | mark).to(tl.float32, bitcast=True)
            out.store([top, left + side * (COLUMNS // 2)], z.to(out.dtype))


@custom_op("bese::activated_product", mutates_args=())
def activated_product(x: Tensor, w: Tensor, squares: Tensor | None, leak: float) -> Tensor:
    """Return the activation of x @ w.T or, given the forward pass's `squares`, x @ w.T times its slope."""
    rows, columns, depth = MLP_TILE
    out, backward = x.new_empty(len(x), len(w)), squares is not None
    blocks = [rows, depth], [columns, depth], [rows, columns // 2], [rows, columns // 2]
    tensors = x.contiguous(), w.contiguous(), out if squares is None else squares, out
    programs = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 3
    across = -(-len(w) // columns)
    last_bit = 1 << 16 if x.dtype == torch.bfloat16 else 1  # This is its place within a float32.
    mlp_kernel[(programs,)](
        *map(TensorDescriptor.from_tensor, tensors, blocks), -(-len(x) // rows) * across, across,
        -(-x.size(1) // depth), *MLP_TILE, programs, leak, last_bit, backward,
        num_warps=8, num_stages=3 if backward else 4,
    )  # fmt: skip
    return out


activated_product.register_fake(lambda x, w, squares, leak: x.new_empty(x.size(0), w.size(0)))


class FusedMLP(torch.autograd.Function):
    """This is the whole MLP for x (tokens, width). It keeps one hidden tensor where torch would keep two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor, leak: float) -> Tensor:
        squares = activated_product(x, up, None, leak)
        ctx.leak = leak
        ctx.save_for_backward(x, up, down, squares)
        return squares @ down.T

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        x, up, down, squares = ctx.saved_tensors
        d_hidden = activated_product(d_out, down.T, squares, ctx.leak)
        return d_hidden @ up, d_hidden.T @ x, d_out.T @ squares, None
