import pytest
import safetensors.torch
import torch

import bese
from bese.errors import InputError
from bese.gpt import load_run, load_weights, make_config, train
from tests.gpt.toy import FROZEN, random_model, tiny_config, train_tiny
from tests.support import prose


def rescored(out_dir, source, **settings):
    """No setting of the model is repeated here, since the run's folder has them."""
    config = make_config(init_from=source, out_dir=out_dir, iterations=0, precision="fp32", **settings)
    return train(config, echo=lambda line: None).summary


def test_a_run_is_quantized_again_from_its_float_weights(data, tmp_path):
    first = train_tiny(tmp_path / "first", **data, xsa=True, ema_decay=0.5).summary
    again = rescored(tmp_path / "again", tmp_path / "first", **data, keep_float_max_numel=0)
    assert (again.unquantized_score, again.artifact_sha256) == (
        first.unquantized_score,
        first.artifact_sha256,
    )


def test_an_old_run_gives_its_quantized_weights_and_says_so(tmp_path):
    data = {"data_path": FROZEN / "shards", "tokenizer_path": FROZEN / "int8/tokenizer.json"}
    again = rescored(tmp_path, FROZEN / "int8", **data)
    assert again.unquantized_score.val_bpb == pytest.approx(load_run(FROZEN / "int8").summary.score.val_bpb)
    assert "its quantized weights" in (tmp_path / "train.log").read_text()


def test_training_goes_on_from_the_weights(data, finished, tmp_path):
    assert train_tiny(tmp_path, **data, init_from=finished.folder).val_bpb < finished.val_bpb


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_safetensors_file_gives_the_weights(data, tmp_path, dtype):
    weights = {name: tensor.to(dtype) for name, tensor in random_model(tiny_config()).state_dict().items()}
    safetensors.torch.save_file(weights, tmp_path / "w.safetensors")
    train_tiny(tmp_path / "run", **data, init_from=tmp_path / "w.safetensors", iterations=0)
    kept = torch.load(tmp_path / "run/final_model.pt")["weights"]
    torch.testing.assert_close(kept, weights, rtol=0, atol=0, check_dtype=False)


def test_weights_that_cannot_be_used_are_refused_before_anything_is_written(data, finished, tmp_path):
    for source, settings, message in [
        (finished.folder, {"model_dim": 32}, r"c_k\.weight is \(8, 16\) there, and \(16, 32\) in the model"),
        (finished.folder, {"smear": True}, "smear_gate.weight is absent there"),
        (finished.folder / "train.log", {}, r"a run folder, a \.pt or a \.safetensors file"),
        (tmp_path / "nothing", {}, "No such file"),
        (tmp_path, {}, "not a finished run"),
    ]:
        with pytest.raises(InputError, match=message):
            train_tiny(tmp_path / "run", **data, **settings, init_from=source)
    assert not (tmp_path / "run").exists()
    with pytest.raises(InputError, match="overwrite its INIT_FROM"):
        train_tiny(finished.folder, **data, init_from=finished.folder, overwrite=True)


def test_shards_of_another_tokenizer_of_the_same_size_are_refused(tmp_path):
    for seed in 1, 2:
        bese.export(prose(30), bese.train(prose(30, seed), 300), tmp_path / f"shards{seed}", val_docs=2)
    first = train_tiny(tmp_path / "first", data_path=tmp_path / "shards1", iterations=1)
    with pytest.raises(InputError, match=r"not the tokenizer that made .*shards2.*INIT_FROM"):
        train_tiny(tmp_path / "second", data_path=tmp_path / "shards2", init_from=first.folder)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: weights,
        lambda weights: {"model": weights, "step": 7},
        lambda weights: {f"module._orig_mod.{name}": part for name, part in weights.items()},
    ],
)
def test_a_pt_file_gives_the_weights_and_no_path_reaches_the_log(data, tmp_path, wrap):
    weights = dict(random_model(tiny_config()).state_dict())
    torch.save(wrap(weights), tmp_path / "w.pt")
    result = train_tiny(tmp_path / "run", **data, init_from=tmp_path / "w.pt", iterations=0)
    torch.testing.assert_close(load_weights(result.folder), weights, rtol=0, atol=0)
    log = (result.folder / "train.log").read_text()
    assert "INIT_FROM=w.pt " in log and tmp_path.name not in log + str(result.summary.recipe)


def test_nothing_is_run_from_a_pt_file(data, tmp_path):
    class Toucher:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    torch.save({"tok_emb.weight": Toucher()}, tmp_path / "w.pt")
    with pytest.raises(InputError, match="more than tensors"):
        train_tiny(tmp_path / "run", **data, init_from=tmp_path / "w.pt")
    assert not (tmp_path / "touched").exists()


def test_the_new_ids_of_an_extended_tokenizer_start_from_their_parts(tmp_path):
    old = bese.train(prose(40, seed=7), 270)
    bese.export(prose(60, seed=8), old, tmp_path / "old shards", val_docs=5)
    train_tiny(tmp_path / "old", data_path=tmp_path / "old shards", iterations=1)
    new = bese.train(prose(40, seed=7), old.vocab_size + 5, extend=old)
    bese.export(prose(60, seed=8), new, tmp_path / "shards", val_docs=5)
    rescored(tmp_path / "run", tmp_path / "old", data_path=tmp_path / "shards")
    before, after = (
        torch.load(folder / "final_model.pt")["weights"]["tok_emb.weight"]
        for folder in (tmp_path / "old", tmp_path / "run")
    )
    assert torch.equal(after[: old.vocab_size], before) and len(after) == new.vocab_size
    torch.testing.assert_close(after[old.vocab_size], before[list(new.merges[-5])].mean(0))
