import pytest
import torch

from bese.formats.run import load_run_summary
from bese.gpt import load_run
from bese.gpt.learner import Learner
from bese.gpt.runtime import choose_runtime
from tests.gpt.toy import LAUNCHER, TINY, TWO_RANKS, VOCAB_SIZE, launch, tiny_config, train_tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

SHAPE = {"model_dim": 64, "iterations": 30}
ON_GPU = SHAPE | {"device": "cuda", "precision": "auto", "warmup_steps": 2}


@pytest.fixture(autouse=True)
def attention_kernels_restored():
    """A GPU run turns the fallback kernels off for the whole process."""
    yield
    torch.backends.cuda.enable_math_sdp(True)
    torch.backends.cuda.enable_mem_efficient_sdp(True)
    torch.set_float32_matmul_precision("highest")


def test_a_gpu_run_scores_like_a_cpu_run(data, tmp_path):
    on_cpu = train_tiny(tmp_path / "cpu", **data, **SHAPE)
    on_gpu = train_tiny(tmp_path / "gpu", **data, **ON_GPU)
    assert on_gpu.val_bpb == pytest.approx(on_cpu.val_bpb, rel=0.05)
    assert load_run(on_gpu.folder, device="cpu").evaluate()[0].val_bpb == pytest.approx(
        on_gpu.val_bpb, rel=0.01
    )


def test_a_step_never_waits_for_the_gpu():
    config = tiny_config(**ON_GPU, grad_clip_norm=1.0)
    learner = Learner(config, choose_runtime(config))
    batch = torch.randint(VOCAB_SIZE, (2, 2, 5, 16), device="cuda")
    learner.step(batch, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        report = learner.step(batch, 1, seconds=7.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert report.read() == (learner.loss.item(), 7.0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_score_as_one(data, tmp_path):
    one = train_tiny(tmp_path / "one", **data, **ON_GPU)
    done = launch(*TWO_RANKS, LAUNCHER, **(TINY | ON_GPU), **data, out_dir=tmp_path / "two")
    assert done.returncode == 0, done.stderr
    assert load_run_summary(tmp_path / "two").score.val_bpb == pytest.approx(one.val_bpb, rel=0.05)


def test_the_baseline_shape_passes_its_check():
    done = launch(LAUNCHER.parent / "scripts/check_gpu.py")
    assert done.returncode == 0, done.stdout + done.stderr
