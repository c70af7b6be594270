import pytest
import torch

from bese.gpt import make_config
from bese.gpt.optim import Muon, Trainer, orthogonalize, schedule_of
from bese.gpt.runtime import Runtime, choose_runtime
from tests.gpt.toy import CPU, FULL_RATE, VOCAB_SIZE, new_trainer, random_model, tiny_config


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_steps_like_torchs(dtype):
    torch.manual_seed(0)
    shapes = [(16, 48), (48, 16), (16, 48), (8, 32), (48, 16)]
    ours, theirs = ([torch.zeros(shape, requires_grad=True) for shape in shapes] for _ in range(2))
    optimizers = (
        Muon(ours, lr=0.04, momentum=0.9, steps=5, dtype=dtype),
        torch.optim.Muon(theirs, lr=0.04, momentum=0.9, weight_decay=0),
    )
    for _ in range(4):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
        for mine, other in zip(ours, theirs, strict=True):
            assert (mine - other).norm() < 0.03 * other.norm()  # torch's iteration rounds to bf16


def test_a_zero_gradient_gives_a_zero_update():
    assert not orthogonalize(torch.zeros(2, 4, 8), 5).any()


@pytest.mark.parametrize("tied", [True, False])
def test_every_parameter_is_trained(tied):
    trainer = new_trainer(tiny_config(tie_embeddings=tied, num_layers=3), CPU)
    before = {name: weights.clone() for name, weights in trainer.model.named_parameters()}
    for step in range(4):
        trainer.step(torch.randint(VOCAB_SIZE, (1, 2, 5, 16)), step, FULL_RATE)
    assert [name for name, now in trainer.model.named_parameters() if now.equal(before[name])] == []


def test_accumulated_passes_give_the_whole_batchs_mean_loss_and_gradient():
    batch = torch.randint(VOCAB_SIZE, (5, 2, 1, 16))
    trainer, plain = new_trainer(tiny_config(), CPU), new_trainer(tiny_config(), CPU).model
    reported, _ = trainer.step(batch, 0, FULL_RATE).read()
    loss = torch.nn.functional.cross_entropy(plain.logits(batch[:, 0, 0]).mT, batch[:, 1, 0])
    expected = torch.autograd.grad(loss, list(plain.parameters()))
    assert reported == pytest.approx(loss.item())
    torch.testing.assert_close([weights.grad for weights in trainer.model.parameters()], list(expected))


def test_gradients_are_clipped():
    trainer = new_trainer(tiny_config(grad_clip_norm=0.01), CPU)
    trainer.step(torch.randint(VOCAB_SIZE, (1, 2, 5, 16)), 0, FULL_RATE)
    norm = torch.cat([weights.grad.flatten() for weights in trainer.model.parameters()]).norm()
    assert norm.item() == pytest.approx(0.01, rel=1e-3)


def test_a_step_reads_no_value_from_the_device():
    """Meta tensors hold no values, so whatever would make a host wait for its GPU raises here."""
    trainer = new_trainer(tiny_config(grad_clip_norm=1.0), Runtime(torch.device("meta"), torch.bfloat16))
    trainer.optimizers[0].step = lambda: None  # torch's fused Adam takes no meta tensors
    with pytest.raises(NotImplementedError) as stop:
        trainer.step(torch.zeros(2, 2, 5, 16, dtype=torch.int64, device="meta"), 0, FULL_RATE)
    assert "non_blocking=True" in str(stop.traceback[-1].statement)  # the report's copy, which comes last


@pytest.mark.parametrize(
    ("cap", "step", "scale"),
    [(0, 0, 1), (0, 800, 1), (0, 900, 0.5), (0, 1000, 0), (50, 300, 1), (50, 450, 0.25), (50, 600, 0)],
)
def test_the_rate_falls_over_the_last_steps_by_count_or_by_clock(cap, step, scale):
    config = tiny_config(iterations=1000, warmdown_iters=200, max_wallclock_seconds=cap)
    assert schedule_of(config, step, step_seconds=0.1).rate_scale == pytest.approx(scale)


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_cpu_uses_bf16_only_where_it_is_native(monkeypatch, native, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    assert choose_runtime(tiny_config(precision="auto")).dtype == dtype


@pytest.mark.parametrize(("step", "scale"), [(0, 1), (60, 1), (230, 0.5), (390, 0.1), (500, 0.1)])
def test_the_records_rate_follows_the_clock_less_the_calibration(step, scale):
    config = make_config(preset="record", calibration_seconds=8)
    assert schedule_of(config, step, step_seconds=592 / 400).rate_scale == pytest.approx(scale)


def test_a_step_of_the_record_follows_its_recipe():
    """The recipe's formulas, written out with one matrix at a time."""
    config = tiny_config(preset="record", num_layers=9, rope_dims=4, bos_id=1, micro_batch_tokens=80)
    trainer = Trainer(random_model(config), CPU)
    named = dict(trainer.model.named_parameters())
    expected = {name: weights.detach().clone() for name, weights in named.items()}
    average = dict.fromkeys(named, 0.0)
    first, second = dict.fromkeys(named, 0.0), dict.fromkeys(named, 0.0)
    for count, step in enumerate((0, 750), 1):
        trainer.step(torch.randint(VOCAB_SIZE, (1, 2, 5, 16)), step, FULL_RATE._replace(rate_scale=0.5))
        assert trainer.gradients.norm().item() == pytest.approx(0.3, rel=1e-4)
        for name, weights in expected.items():
            gradient = named[name].grad
            if name.startswith("blocks.") and name.endswith(".weight"):
                rate, decay, momentum = 0.013, 0.095, {0: 0.92, 750: 0.945}[step]
                first[name] = momentum * first[name] + gradient
                update = gradient + momentum * first[name]
                update = orthogonalize((update / update.norm(dim=1, keepdim=True).clamp(min=1e-7))[None], 5)[
                    0
                ]
                update *= max(1, weights.size(0) / weights.size(1)) ** 0.5
            else:
                rate, decay = (0.015, 0.085) if name == "tok_emb.weight" else (0.01, 0.02)
                first[name] = 0.9 * first[name] + 0.1 * gradient
                second[name] = 0.99 * second[name] + 0.01 * gradient**2
                update = first[name] / (1 - 0.9**count) / ((second[name] / (1 - 0.99**count)).sqrt() + 1e-8)
            weights.mul_(1 - rate * decay).sub_(rate * update)
            average[name] = 0.9965 * average[name] + 0.0035 * weights
    torch.testing.assert_close(dict(trainer.model.state_dict()), expected, atol=2e-6, rtol=0)
    average = {name: weights / (1 - 0.9965**2) for name, weights in average.items()}
    torch.testing.assert_close(trainer.final_weights(), average, atol=2e-6, rtol=0)
