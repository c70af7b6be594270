import itertools

import torch
from click.testing import CliRunner

import bese
from bese.cli.sample import command as sample
from bese.gpt import GPT, SavedRun, load_run
from bese.reports.sampling import sample_text
from tests.gpt.toy import FROZEN, train_tiny
from tests.support import prose

RUN = FROZEN / "int8"


def test_the_prompt_follows_bos_and_a_new_bos_starts_a_paragraph(monkeypatch):
    prompts = []
    monkeypatch.setattr(
        SavedRun, "generate", lambda run, ids, count, **_: prompts.append(list(ids)) or [8, 1, 39]
    )
    assert sample_text(load_run(RUN), "Sat") == "sati\n\neta"
    assert prompts == [[1, 10, 6, 5]]


def test_special_text_is_read_as_in_training_and_eos_ends_the_sample(tmp_path, command, monkeypatch):
    tokenizer = bese.train(prose(20), 280, special_tokens=["<|user|>"])
    bese.export(prose(20, seed=2), tokenizer, tmp_path / "shards", val_docs=1, special_text="token")
    train_tiny(tmp_path / "run", data_path=tmp_path / "shards", iterations=0)
    prompts, script = [], itertools.cycle([*tokenizer.encode("!"), tokenizer.eos_id])

    def predict(model, ids, last):
        prompts.append(ids[0].tolist())
        return 99.0 * torch.nn.functional.one_hot(torch.tensor([[next(script)]]), 280)

    monkeypatch.setattr(GPT, "predict", predict)
    assert command("sample", tmp_path / "run", "<|user|>")[1] == "<|user|>!\n"
    assert len(prompts) == 2 and prompts[0] == [1, tokenizer.special_tokens["<|user|>"]]
    command("sample", tmp_path / "run", "<|user|>", "--special-text", "text")
    assert prompts[2] == [1, *tokenizer.encode("<|user|>")]

    bese.train(prose(20, seed=3), 280).save(tmp_path / "run/tokenizer.json", overwrite=True)
    status, _, error = command("sample", tmp_path / "run")
    assert status == 2 and "not the tokenizer that this run was trained with" in error


def test_the_command_continues_the_prompt_as_its_seed_says():
    def text(seed):
        return CliRunner().invoke(sample, [str(RUN), "stone", "--tokens", "40", "--seed", seed]).stdout

    assert text("1") == text("1") != text("2")
    assert text("1").startswith("stone")
