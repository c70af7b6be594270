import pytest
import torch

from bese.formats.run import load_run_summary
from bese.gpt import load_run
from bese.gpt.checks import choose_kernels
from bese.gpt.runtime import choose_runtime
from tests.gpt.toy import (
    FULL_RATE,
    LAUNCHER,
    TINY,
    TWO_RANKS,
    VOCAB_SIZE,
    launch,
    new_trainer,
    tiny_config,
    train_tiny,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

# The preset is named because the automatic one gives a GPU another schedule than a CPU.
SHAPE = {"preset": "small", "model_dim": 64, "iterations": 30}
ON_GPU = SHAPE | {"device": "cuda", "precision": "auto", "warmup_steps": 2}
RECORD_TECHNIQUES = {"preset": "record-small", "num_layers": 3, "ema_decay": 0.5, "eval_mode": "stream"}


@pytest.fixture(autouse=True)
def precision_restored():
    """A GPU run turns TF32 on for the whole process."""
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("settings", [{}, RECORD_TECHNIQUES], ids=["baseline", "record"])
def test_a_gpu_run_scores_like_a_cpu_run(data, tmp_path, settings):
    lines = []
    on_cpu = train_tiny(tmp_path / "cpu", **data, **(SHAPE | settings))
    on_gpu = train_tiny(tmp_path / "gpu", lines.append, **data, **(ON_GPU | settings))
    if torch.cuda.get_device_capability()[0] == 9:
        assert any(line.startswith("kernels:triton") for line in lines), lines
    assert on_gpu.val_bpb == pytest.approx(on_cpu.val_bpb, rel=0.05)
    assert load_run(on_gpu.folder, device="cpu").evaluate()[0].val_bpb == pytest.approx(
        on_gpu.val_bpb, rel=0.01
    )


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9, reason="needs a Hopper GPU"
)
def test_flex_attention_masks_documents_as_the_plain_mask_does():
    shape = {"model_dim": 128, "train_seq_len": 256, "train_batch_tokens": 1024}
    config = tiny_config(**(ON_GPU | shape), document_masks=True, bos_id=1)
    trainer = new_trainer(config, choose_runtime(config))
    (line,) = choose_kernels(
        trainer, lambda length: torch.randint(VOCAB_SIZE, (1, 2, 4, length), device="cuda")
    )
    assert trainer.model.fused, line


def test_a_step_never_waits_for_the_gpu():
    config = tiny_config(**(ON_GPU | RECORD_TECHNIQUES))
    trainer = new_trainer(config, choose_runtime(config))
    batch = torch.randint(VOCAB_SIZE, (2, 2, 5, 16), device="cuda")
    trainer.step(batch, 0, FULL_RATE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        report = trainer.step(batch, 1, FULL_RATE, seconds=7.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert report.read() == (trainer.loss.item(), 7.0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_score_as_one(data, tmp_path):
    one = train_tiny(tmp_path / "one", **data, **ON_GPU)
    done = launch(*TWO_RANKS, LAUNCHER, **(TINY | ON_GPU), **data, out_dir=tmp_path / "two")
    assert done.returncode == 0, done.stderr
    assert load_run_summary(tmp_path / "two").score.val_bpb == pytest.approx(one.val_bpb, rel=0.05)


def test_the_baseline_shape_passes_its_check():
    done = launch(LAUNCHER.parent / "scripts/check_gpu.py")
    assert done.returncode == 0, done.stdout + done.stderr
