import pytest

import bese
from tests.support import prose, write_jsonl


@pytest.fixture
def folder(tmp_path, monkeypatch, tokenizer):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "corpus.jsonl", prose(60, seed=5))
    tokenizer.save("loose.json")
    return tmp_path


TRAIN = "train", "corpus.jsonl", "--vocab-size", 270
WRITERS = [TRAIN, *(("convert", "loose.json", "--to", target) for target in ("hf", "tiktoken", "lut"))]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    "content", [b'{"text": "one document"}\n', b"\nnotes", b"YQ== 0\n", b'{"model": {}}']
)
def test_a_users_file_is_replaced_only_if_asked(folder, command, writer, content):
    (folder / "mine").write_bytes(content)
    status, _, error = command(*writer, "-o", "mine")
    assert (status, (folder / "mine").read_bytes()) == (2, content)
    assert "--overwrite" in error
    assert command(*writer, "-o", "mine", "--overwrite")[0] == 0
    assert (folder / "mine").read_bytes() != content
    assert command(*writer, "-o", "mine")[0] == 0  # the same content
    (folder / "empty").touch()
    assert command(*writer, "-o", "empty")[0] == 0


def test_the_refusal_comes_before_the_corpus_is_read(folder, command):
    (folder / "bad.jsonl").write_text("{")
    assert "--overwrite" in command("train", "bad.jsonl", "-o", "corpus.jsonl")[2]


def test_only_a_tokenizer_replaces_a_loose_tokenizer(folder, command, tokenizer):
    tokenizer.save("other.json")
    assert command("convert", "loose.json", "--to", "lut", "-o", "other.json")[0] == 2
    assert command("convert", "loose.json", "--to", "hf", "-o", "other.json")[0] == 0
    assert command(*TRAIN, "-o", "other.json")[0] == 0
    assert bese.load("other.json").vocab_size == 270


def test_an_exports_tokenizer_is_not_loose(folder, tokenizer):
    bese.export(folder / "corpus.jsonl", tokenizer, "shards", 2)
    (folder / "link.json").symlink_to("shards/tokenizer.json")
    other = bese.train(prose(9), 270)
    for path in "shards/tokenizer.json", "link.json":
        with pytest.raises(bese.InputError, match="tokenizer of an export"):
            other.save(path)
        tokenizer.save(path)
    other.save("shards/tokenizer.json", overwrite=True)


def test_a_sweep_replaces_only_a_sweep(folder, command):
    sweep = "sweep", "corpus.jsonl", "--vocab-sizes", 270, "--val-docs", 2, "-o", "."
    (folder / "sweep.json").write_text('{"learning_rate": [1, 2]}')
    assert command(*sweep)[0] == 2
    assert command(*sweep, "--overwrite")[0] == command(*sweep)[0] == 0
