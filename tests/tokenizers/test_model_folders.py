"""transformers is the oracle for a folder whose tokenizer is not a tokenizer.json."""

import io
import json
import pickle

import huggingface_hub.constants
import pytest
import sentencepiece

import bese
from tests.support import prose
from tests.tokenizers.peers import rank_file, run_with_old_library, write_json

TEXTS = ["the nationzorblat", "zorblat of peace", "<|stop|>we <|stop|> must<s>work", "a zorblat zorblatin"]
TRANSFORMERS = """
import transformers
library = transformers.AutoTokenizer.from_pretrained(given["folder"])
ids = [library.encode(text, add_special_tokens=False) for text in given["texts"]]
print(json.dumps([ids, library.eos_token_id, len(library)]))
"""


@pytest.fixture
def folder(tmp_path):
    content = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 330, "byte_fallback": True, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(20)), model_writer=content, **options
    )
    (tmp_path / "model").mkdir()
    (tmp_path / "model/tokenizer.model").write_bytes(content.getvalue())
    write_json(tmp_path / "model/added_tokens.json", {"<|stop|>": 330, "zorblat": 331})
    settings = {"tokenizer_class": "LlamaTokenizer", "eos_token": "<|stop|>", "legacy": False}
    write_json(tmp_path / "model/tokenizer_config.json", settings)
    return tmp_path / "model"


def test_a_sentencepiece_folder_gives_the_ids_of_transformers_also_from_an_export(folder, tmp_path):
    expected = run_with_old_library(TRANSFORMERS, {"folder": str(folder), "texts": TEXTS})
    bese.export(TEXTS, folder, tmp_path / "shards", special_text="token")
    assert bese.verify(tmp_path / "shards", TEXTS).ok
    for ours in pickle.loads(pickle.dumps(bese.load(folder))), bese.load(tmp_path / "shards/tokenizer.json"):
        ids = [ours.encode(text, special_text="token") for text in TEXTS]
        assert [ids, ours.eos_id, ours.vocab_size] == expected
        assert [ours.decode(ours.encode(text)) for text in TEXTS] == TEXTS
        assert ours.encode_with_offsets(TEXTS[0])[1][-1] == (10, 17)


def test_with_legacy_settings_each_stretch_gets_a_dummy_space(folder):
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer", "legacy": True})
    ours, library = bese.load(folder), sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    assert ours.encode("wezorblatmust") == [*library.encode("we"), 331, *library.encode("must")]
    assert ours.decode(ours.encode("wezorblatmust")) == "wezorblatmust"


def test_the_reported_folder(test_data):
    wanted = json.loads((test_data / "faults/sp-folder-settings/want.json").read_text())
    ours = bese.load(test_data / "faults/sp-folder-settings/folder")
    assert [ours.encode(wanted["text"]), ours.eos_id, ours.vocab_size] == [
        wanted[key] for key in ("ids", "eos", "size")
    ]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        (
            "tokenizer_config.json",
            b'{"tokenizer_class": "XLMRobertaTokenizer"}',
            "XLMRobertaTokenizer has rules",
        ),
        ("added_tokens.json", b'{"zorblat": 7}', "'zorblat' the id 7"),
        ("tokenizer.model", rank_file({bytes([byte]): byte for byte in range(256)}), "another id or role"),
    ],
    ids=["class", "id", "ranks"],
)
def test_settings_that_cannot_be_followed_are_refused(folder, file, content, cause):
    (folder / file).write_bytes(content)
    with pytest.raises(bese.InputError, match=cause):
        bese.load(folder, split="gpt2" if file == "tokenizer.model" else None)


def test_a_repository_is_read_through_the_hubs_cache(folder, tmp_path, monkeypatch, command):
    repository, commit = tmp_path / "hub/models--org--name", "0" * 40
    for part in "refs", "snapshots":
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    folder.rename(repository / "snapshots" / commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert command("encode", "hf://org/name", "zorblat")[:2] == (0, "331\n")
    assert (
        command(
            "export",
            write_json(tmp_path / "c.jsonl", {"text": "we"}),
            "--val-docs",
            0,
            "--tokenizer",
            "hf://org/name",
            "-o",
            tmp_path / "out",
        )[0]
        == 0
    )
    for name, cause in ("org/other", "unreachable"), ("a/b/c", "not a repository's name"):
        status, _, error = command("encode", f"hf://{name}", "text")
        assert status == 2 and f"hf://{name}: " in error and cause in error and error.count("\n") == 1
