"""Compile each Triton kernel for the H100, as each preset launches it. This needs no GPU."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from bese.gpt import kernels, make_config

H100 = GPUTarget("cuda", 90, 32)
MAX_SHARED_BYTES = 232_448  # An H100 gives one block 227 KiB.


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """Make each launch compile its kernel instead, and collect the results."""
    results, launch = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_target=lambda: H100,
        get_current_device=lambda: "H100",
        get_current_stream=lambda device: 0,
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(
        triton.JITFunction,
        "run",
        lambda kernel, *args, **options: results.append(launch(kernel, *args, **options | {"warmup": True})),
    )
    return results


@pytest.mark.parametrize("preset", ["baseline", "record"])
def test_each_kernel_compiles_and_fits_in_shared_memory(compiled, preset):
    config = make_config(preset=preset)
    width, length, size = config.model_dim, config.train_seq_len, config.model_dim // config.num_heads

    def tensor(*shape, dtype=torch.bfloat16):
        return torch.zeros(shape, dtype=dtype)

    qkv = tensor(1, length, config.num_heads + 2 * config.num_kv_heads, size)
    angles = tensor(length, (config.rope_dims or size) // 2, dtype=torch.float32)
    inputs = qkv, angles, angles, tensor(config.num_heads, dtype=torch.float32)
    kernels.heads_gradient(*inputs, kernels.prepare_heads(*inputs))
    x, up = tensor(length, width), tensor(int(config.mlp_mult * width), width)
    kernels.activated_product(x, up, kernels.activated_product(x, up, None, config.mlp_leak), config.mlp_leak)

    defined = [name for name, value in vars(kernels).items() if isinstance(value, triton.JITFunction)]
    assert sorted(kernel.name for kernel in compiled) == sorted(2 * defined)  # forward and backward
    for kernel in compiled:
        assert kernel.asm["cubin"] and kernel.metadata.shared <= MAX_SHARED_BYTES, kernel.name
