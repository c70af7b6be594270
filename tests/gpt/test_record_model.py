"""The record's model, against values from the record's own code, and each technique by itself."""

import numpy as np
import pytest
import torch

from bese.gpt import GPT, Config, Role, make_config
from tests.gpt.toy import VOCAB_SIZE, random_model, tiny_config

TINY_RECORD = {"vocab_size": 64, "model_dim": 32, "num_heads": 4, "num_kv_heads": 2, "rope_dims": 4}
SWITCHES = [
    {"smear": True},
    {"rope_dims": 4},
    {"xsa": True},
    {"attention_gate": True},
    {"mlp_leak": 0.5},
    {"norm_scale": True},
    {"skip_gates": True},
    {"parallel_layers": 1},
    {"loop_passes": 2, "loop_first_layer": 1, "loop_last_layer": 1},
    {"document_masks": True},
]
EVERYTHING = {name: value for switch in SWITCHES for name, value in switch.items()}


def some_ids(length):
    ids = torch.randint(4, VOCAB_SIZE, (2, length), generator=torch.Generator().manual_seed(0))
    ids[:, 0] = ids[0, 7] = 1
    return ids


@pytest.mark.parametrize("form", ["plain", "looped", "looped_documents"])
def test_loss_and_gradient_equal_the_records(test_data, form):
    known = np.load(test_data / "record/tiny_model.npz")
    model = GPT(make_config(preset="record", **TINY_RECORD, bos_id=1, document_masks="documents" in form))
    model.looped = form != "plain"
    names = [name for name in known if name.startswith("weights/")]
    model.load_state_dict({name.removeprefix("weights/"): torch.tensor(known[name]) for name in names})
    tokens = torch.tensor(known["tokens"])
    loss = model.training_loss(tokens[:, :-1], tokens[:, 1:]) / tokens[:, 1:].numel()
    loss.backward()
    expected = known[f"tok_emb_grad_{form}"]
    assert loss.item() == pytest.approx(float(known[f"loss_{form}"]), rel=2e-6)
    assert np.linalg.norm(model.tok_emb.weight.grad.numpy() - expected) < 1e-4 * np.linalg.norm(expected)


def test_the_record_has_the_published_parameters_in_their_roles():
    with torch.device("meta"):
        model = GPT(make_config(preset="record", vocab_size=8192, orthogonal_init=False))
    counts = dict.fromkeys(Role, 0)
    for name, role in model.roles().items():
        counts[role] += model.get_parameter(name).numel()
    assert sum(counts.values()) == 35_945_671
    assert list(counts.values()) == [4_194_304, 0, 11 * 786_432, 11 * 2_097_152, 23_672 + 8_192 + 66 + 13]
    assert len({point.matrix for point in model.hook_points().values()} - {""}) == 67


def test_the_record_starts_as_its_recipe_says():
    model = GPT(make_config(preset="record", **TINY_RECORD))
    attention, mlp = model.blocks[4].attn, model.blocks[4].mlp
    for matrix in attention.c_q.weight, attention.c_k.weight, attention.c_v.weight, mlp.fc.weight.T:
        torch.testing.assert_close(matrix @ matrix.T, torch.eye(len(matrix)))
    zeros = (
        attention.proj.weight,
        mlp.proj.weight,
        attention.attn_gate_w,
        model.smear_lambda,
        model.skip_gates,
    )
    assert not any(weights.any() for weights in zeros)
    assert (attention.q_gain == 5).all() and (model.parallel_resid_lambdas == 1.1).all()


@pytest.mark.parametrize("switch", SWITCHES, ids=lambda switch: next(iter(switch)))
def test_each_technique_works_alone_and_stays_causal(switch):
    model = random_model(tiny_config(num_layers=3, bos_id=1, **switch))
    baseline = GPT(tiny_config(num_layers=3))
    baseline.load_state_dict(
        {name: model.state_dict()[name][: len(ours)] for name, ours in baseline.state_dict().items()}
    )
    ids = some_ids(16)
    assert (model.logits(ids) - baseline.logits(ids)).abs().max() > 0.01
    changed = ids.clone()
    changed[:, 9:] = 5
    assert model.logits(ids)[:, :9].equal(model.logits(changed)[:, :9])


def test_every_technique_is_off_by_default_and_on_in_both_record_presets():
    names = list(Config().of_topics("technique"))
    assert {name: getattr(Config, name) for name in names if getattr(Config, name)} == {"loop_passes": 1}
    for preset in "record", "record-small":
        config = make_config(preset=preset)
        assert [name for name in names if getattr(config, name) == getattr(Config, name)] == [
            "document_masks"
        ]


def test_with_masks_a_document_sees_nothing_of_the_one_before():
    model, ids = random_model(tiny_config(num_layers=3, bos_id=1, **EVERYTHING)), some_ids(16)
    changed = ids.clone()
    changed[0, 1:7] = 5
    assert model.logits(ids)[0, 7:].equal(model.logits(changed)[0, 7:])


@pytest.mark.parametrize("settings", [{}, EVERYTHING, EVERYTHING | {"document_masks": False}])
def test_a_cache_gives_the_whole_windows_logits_even_past_the_training_length(settings):
    model, ids = random_model(tiny_config(num_layers=3, bos_id=1, **settings)).double(), some_ids(20)
    model.compute_dtype = torch.float64
    cache = {}
    parts = [model.predict(part, cache=cache) for part in ids.split([5] + [1] * 15, dim=1)]
    torch.testing.assert_close(torch.cat(parts, dim=1), model.logits(ids))
    torch.testing.assert_close(model.predict(ids, last=3), model.logits(ids)[:, -3:])


def test_a_tap_sees_each_matrix_and_five_adapter_sites_a_visit():
    model, ids = random_model(tiny_config(num_layers=3, bos_id=1, **EVERYTHING)), some_ids(16)
    seen = []

    def hook(point, x, y):
        if point.matrix:
            torch.testing.assert_close(y, x @ model.get_parameter(point.matrix).T)
        seen.append(point)
        return y

    with model.hooked(hook):
        model.logits(ids)
    model.logits(ids)
    assert sum(point.adapts for point in seen) == 4 * 5 + 1
    assert sum(bool(point.matrix) for point in seen) == 4 * 6 + 1
    assert seen[-1].matrix == "tok_emb.weight"
