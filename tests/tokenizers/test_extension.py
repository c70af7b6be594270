import lzma

import pytest

import bese
from bpe_fast import reference
from tests.support import prose, unpack, write_jsonl
from tests.tokenizers.peers import byte_level_file, library_ids, run_with_old_library, write_json

OLD_IDS = """
library = tokenizers.Tokenizer.from_file(given["file"])
print(json.dumps([row.ids for row in library.encode_batch(given["texts"], add_special_tokens=False)]))
"""


def keeps_old_ids(base, extended):
    ids = list(range(base.vocab_size))
    assert extended.decode_bytes(ids) == base.decode_bytes(ids)
    assert extended.special_tokens.items() >= base.special_tokens.items()
    assert (extended.bos_id, extended.eos_id, extended.pad_id) == (base.bos_id, base.eos_id, base.pad_id)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"split": "none"},
        {"transform": "case", "cross_words_after": 270},
        {"alphabet": "bese"},
        {"split": r"regex:\s?\S+"},
    ],
)
def test_extending_on_the_same_text_gives_the_larger_tokenizer(documents, tmp_path, options):
    bese.train(documents, 300, extend=bese.train(documents, 280, **options)).save(tmp_path / "t.json")
    assert bese.load(tmp_path / "t.json").merges == bese.train(documents, 300, **options).merges


@pytest.mark.parametrize("transform", ["none", "case"])
def test_new_ids_follow_the_special_tokens(documents, tmp_path, transform):
    base = bese.train(prose(9, seed=5), 270, special_tokens=["<|user|>", "<|end|>"], transform=transform)
    bese.train(documents, 310, extend=bese.train(documents, 290, extend=base)).save(tmp_path / "t.json")
    extended = bese.load(tmp_path / "t.json")
    keeps_old_ids(base, extended)
    assert extended.vocab_size == 310 and (transform == "none") == bool(extended.foreign_file)
    ids = base.encode(documents[0] + "<|end|>", special_text="token")
    assert extended.decode(extended.encode(documents[0])) == documents[0]
    # Within a word, the new merges apply in order to the old ids.
    for word in " nation", " people", " naïve":
        assert extended.encode(word) == reference.encode(base.encode(word), extended.merges[8:], 270)
    assert extended.encode("<|end|>", special_text="token") == ids[-1:]


@pytest.mark.parametrize("name", ["llama3", "pythia-70m"])
def test_the_library_runs_an_extended_published_tokenizer(
    models, test_data, multilingual, real_texts, tmp_path, name
):
    source = models / name
    if name == "llama3":
        source = tmp_path / "tokenizer.model"
        source.write_bytes(lzma.decompress((test_data / "tokenizers/llama3.tiktoken.xz").read_bytes()))
    base, file = bese.load(source), tmp_path / "extended.json"
    extended = bese.train(multilingual, base.vocab_size + 2000, extend=base)
    extended.save(file)
    keeps_old_ids(base, extended)
    assert extended.vocab_size == base.vocab_size + 2000 and extended.description.startswith("bpe, bytes")
    texts = [*real_texts, f"a{next(iter(base.specials.tokens))}b    c"]
    ids = unpack(*extended.encode_batch(texts, special_text="token"))
    assert (
        ids
        == library_ids(file, texts, "token")
        == run_with_old_library(OLD_IDS, {"file": str(file), "texts": texts})
    )
    assert sum(map(len, ids)) < 0.9 * len(base.encode_batch(texts)[0])


def test_a_merge_never_spells_an_old_token_that_no_merge_makes(tmp_path):
    record = byte_level_file()
    record["model"]["vocab"]["ab"] = 256
    base = bese.load(write_json(tmp_path / "t.json", record))
    extended = bese.train(["ab"] * 3 + ["abc", "xy"] * 2, 259, extend=base)
    assert extended.vocab[257:] == ["<bos>", "xy"] and extended.encode("ab") == base.encode("ab")


def test_the_command_prints_the_saving_and_keeps_validation_unlearned(tokenizer, command, tmp_path):
    corpus, base, file = (
        write_jsonl(tmp_path / "c.jsonl", prose(100, seed=2)),
        tmp_path / "old.json",
        tmp_path / "new.json",
    )
    bese.train(prose(3, seed=9), 270).save(base)
    status, out, _ = command(
        "train", corpus, "--extend", base, "--vocab-size", 300, "--val-docs", 4, "-o", file
    )
    before, after = (len(bese.load(path).encode_batch(prose(4, seed=2))[0]) for path in (base, file))
    assert status == 0 and f"{before - after:,} tokens saved" in out
    assert bese.export(corpus, file, tmp_path / "shards")["splits"]["val"]["documents"] <= 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"vocab_size": 320}, "has 320 ids"),
        ({"vocab_size": None}, "has 320 ids"),
        ({"transform": "case"}, "own stages"),
        ({"split": "o200k"}, "split is gpt2"),
    ],
)
def test_what_cannot_apply_is_refused(tokenizer, options, cause):
    with pytest.raises(bese.InputError, match=cause):
        bese.train("text", **{"vocab_size": 330, "extend": tokenizer} | options)


def test_only_a_bpe_is_extended():
    with pytest.raises(bese.InputError, match="only a byte-level BPE"):
        bese.train("text", 330, extend=bese.train("abc", model="chars"))
