"""Choose the device and the precision, and find this process's place among the ranks."""

import importlib
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.attention import SDPBackend, sdpa_kernel

from bese.errors import InputError
from bese.gpt.config import Config

FASTEST_ATTENTION_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
MAX_GRAPHS = 64  # Each form of a function is compiled apart, and torch's own limit is 8.


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype
    compiles: bool = False
    rank: int = 0
    ranks: int = 1

    @property
    def on_cuda(self) -> bool:
        return self.device.type == "cuda"

    def describe(self) -> str:
        if self.on_cuda:
            return f"{self.ranks}x {torch.cuda.get_device_name(self.device)}"
        return f"CPU, {self.ranks * torch.get_num_threads()} thread(s)"

    def compiled(self, function: Any) -> Any:
        """Compile the function if the run compiles. A graph break is an error, not a silent loss of speed."""
        return torch.compile(function, dynamic=False, fullgraph=True) if self.compiles else function

    def from_first_rank(self, value: Any) -> Any:
        """Return rank 0's `value` on every rank."""
        values = [value]
        if self.ranks > 1:
            distributed.broadcast_object_list(values, src=0)
        return values[0]

    def sum_over_ranks(self, tensor: Tensor) -> None:
        if self.ranks > 1:
            distributed.all_reduce(tensor)

    def pinned(self, tensor: Tensor) -> Tensor:
        """Return the tensor in pinned memory, which is copied to the GPU while the host goes on."""
        if not self.on_cuda:
            return tensor
        with torch.cuda.device(self.device):  # A new thread would otherwise open a context on GPU 0.
            return tensor.pin_memory()

    def forget_peak_memory(self) -> None:
        if self.on_cuda:
            torch.cuda.reset_peak_memory_stats()

    def wait_for_device(self) -> None:
        if self.on_cuda:
            torch.cuda.synchronize(self.device)


def cudnn_attention(wanted: bool) -> AbstractContextManager:
    """Prefer cuDNN's attention. It is the fastest on an H100, but is slow to plan each new shape."""
    return sdpa_kernel(FASTEST_ATTENTION_FIRST, set_priority=True) if wanted else nullcontext()


def choose_runtime(config: Config, rank: int = 0, ranks: int = 1, local_rank: int = 0) -> Runtime:
    if config.threads:
        torch.set_num_threads(config.threads)
    on_cuda = config.device == "cuda" or (config.device == "auto" and torch.cuda.is_available())
    device = _claim_gpu(local_rank) if on_cuda else torch.device("cpu")
    bf16 = config.precision == "bf16" or (config.precision == "auto" and _has_native_bf16(device))
    if on_cuda:
        torch.backends.cuda.enable_cudnn_sdp(False)  # `cudnn_attention` allows it where the shapes are fixed.
        torch.set_float32_matmul_precision("high")  # TF32
    compiles = on_cuda if config.compile == "auto" else config.compile == "1"
    if compiles:
        torch.compiler.reset()  # Earlier runs in this process would use up torch's limit on recompilations.
        torch._dynamo.config.recompile_limit = MAX_GRAPHS
    return Runtime(device, torch.bfloat16 if bf16 else torch.float32, compiles, rank, ranks)


@contextmanager
def join_ranks(config: Config) -> Iterator[Runtime]:
    """Join the other processes if torchrun started this one."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
    place = [int(os.environ[name]) for name in names] if all(name in os.environ for name in names) else []
    runtime = choose_runtime(config, *place)
    if runtime.ranks == 1:
        yield runtime
        return
    # Adam imports this anyway. Imported later, its default arguments would keep the group's threads alive
    # until exit, where they can abort the process.
    importlib.import_module("torch._dynamo")
    if runtime.on_cuda:
        distributed.init_process_group("nccl", device_id=runtime.device)
    else:
        distributed.init_process_group("gloo")
    yield runtime
    # This is reached only after success. A rank that failed must exit, so that torchrun stops the others.
    distributed.destroy_process_group()


def require_suitable_machine(config: Config) -> None:
    """Refuse to train on the CPU in place of the GPUs that the run was meant for."""
    if config.device == "auto":
        require_working_driver()
        if config.preset == "record" and not torch.cuda.is_available():
            raise InputError(
                f"PRESET=record needs a GPU, and torch {torch.__version__} sees none. Check the driver and "
                "torch's build. On a CPU, use PRESET=record-small, or set DEVICE=cpu."
            )


def require_working_driver() -> None:
    """Refuse GPUs that torch can count but not use. It would otherwise train on the CPU in silence."""
    with warnings.catch_warnings(action="ignore"):  # The error below says the same.
        if not torch.cuda.device_count() or torch.cuda.is_available():
            return
    cause = "it finds no usable driver"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).split(". ")[0]
    raise InputError(
        f"torch {torch.__version__} cannot use this machine's {torch.cuda.device_count()} GPUs: {cause}. It "
        f"needs an NVIDIA driver for CUDA {torch.version.cuda}. Update the driver, install a torch that is "
        "built for the CUDA version that nvidia-smi shows, or set DEVICE=cpu."
    )


def _claim_gpu(index: int) -> torch.device:
    require_working_driver()
    if index >= torch.cuda.device_count():
        raise InputError(
            f"DEVICE=cuda needs GPU {index}, but torch sees {torch.cuda.device_count()} GPUs. "
            "Check the driver and torch's build, start at most one process a GPU, or set DEVICE=cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _has_native_bf16(device: torch.device) -> bool:
    """Return True if the hardware has bf16. Emulated bf16 works too, but is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # These functions are private, so they may go away.
    probes = "_is_avx512_bf16_supported", "_is_amx_tile_supported"
    return any(getattr(torch.cpu, probe, lambda: False)() for probe in probes)
