import numpy as np
import pytest
import torch

from bese.gpt import make_config
from bese.gpt.model import GPT
from tests.gpt.toy import VOCAB_SIZE, random_model, tiny_config


def test_loss_and_gradient_equal_the_challenges(test_data):
    known = np.load(test_data / "baseline/tiny_model.npz")
    model = GPT(
        make_config(preset="baseline", num_layers=3, model_dim=32, num_heads=4, num_kv_heads=2, vocab_size=64)
    )
    names = [name for name in known if name.startswith("weights/")]
    model.load_state_dict({name.removeprefix("weights/"): torch.tensor(known[name]) for name in names})
    tokens = torch.tensor(known["tokens"]).long()
    loss = model(tokens[:, :-1], tokens[:, 1:]) / tokens[:, 1:].numel()
    loss.backward()
    assert loss.item() == pytest.approx(float(known["loss"]), rel=1e-6)
    np.testing.assert_allclose(model.tok_emb.weight.grad, known["tok_emb_grad"], atol=1e-6, rtol=1e-4)


def test_the_baseline_has_the_published_number_of_parameters():
    model = GPT(make_config(preset="baseline", vocab_size=1024))
    assert sum(weights.numel() for weights in model.parameters()) == 17_059_912


def test_no_position_sees_a_later_token():
    model = random_model(tiny_config())
    ids = torch.randint(VOCAB_SIZE, (1, 16))
    changed = ids.clone()
    changed[0, 9] = (ids[0, 9] + 1) % VOCAB_SIZE
    moved = (model.logits(ids) != model.logits(changed)).any(dim=-1)[0]
    assert moved.tolist() == [False] * 9 + [True] * 7


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_model_compiles_as_one_graph(dtype):
    model = random_model(tiny_config(num_layers=3))
    model.compute_dtype = dtype
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for batch in torch.randint(VOCAB_SIZE, (2, 2, 3, 16)):
        assert compiled(*batch) == model(*batch)
    assert len(graphs) == 1
