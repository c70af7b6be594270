import contextlib
import hashlib
import json
import random

import pytest

import bese
from bese.tokenizers.conversion import convert
from bese.tokenizers.loading import load_with_options_that_apply
from bese.tokenizers.published.rank_file import KNOWN_RANKS, KnownRanks
from tests.support import prose


def load_edited(tokenizer, tmp_path, **fields):
    record = json.loads(tokenizer.file_content) | fields
    record["vocab_size"] = fields.get("vocab_size", 260 + len(record["merges"]))
    (tmp_path / "edited.json").write_text(json.dumps(record))
    return bese.load(tmp_path / "edited.json")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"merges": [[260, 5]]}, "not earlier tokens"),
        ({"merges": [[5, 10**9]]}, "not earlier tokens"),
        ({"merges": [[1, 5]]}, "control token"),
        ({"merges": [[5, "5"]]}, "two ids"),
        ({"version": 3}, "format version 3"),
        ({"vocab_size": 5}, "vocab_size"),
        ({"alphabet": "greek"}, "no alphabet"),
        ({"merges": [[5, 5]] + [[token, token] for token in range(260, 360)]}, "longer than the limit"),
    ],
)
def test_a_damaged_file_names_its_fault(tokenizer, tmp_path, fields, cause):
    with pytest.raises(bese.InputError, match=f"edited.json.*{cause}"):
        load_edited(tokenizer, tmp_path, **fields)


def test_doubling_merges_take_no_memory_until_decoded(tokenizer, tmp_path):
    doubling = load_edited(
        tokenizer, tmp_path, merges=[[101, 101]] + [[token, token] for token in range(260, 284)]
    )
    assert doubling.encode("a" * 1025) == [269, 101]
    assert "more symbols" in doubling.vocab[-1]
    with pytest.raises(bese.InputError, match="Decode fewer"):
        doubling.decode([284] * 1000)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved(tokenizer, tmp_path, encoding):
    (tmp_path / "saved.json").write_text(tokenizer.file_content.decode(), encoding, newline="\r\n")
    assert bese.load(tmp_path / "saved.json").merges == tokenizer.merges


def test_compare_gives_each_option_to_the_files_that_take_it(tokenizer, command, tmp_path):
    """The kind of a file shows in its content: Meta names a rank file tokenizer.model."""
    unsplit = bese.train(prose(20), 300, split="none")
    (tmp_path / "tokenizer.model").write_bytes(convert(unsplit, "tiktoken", "ours"))
    tokenizer.save(tmp_path / "ours.tiktoken")
    (tmp_path / "text.txt").write_text("The nation")
    files = tmp_path / "tokenizer.model", tmp_path, tmp_path / "ours.tiktoken"
    options = "--corpus", tmp_path / "text.txt", "--split", "none", "--json"
    status, out, err = command("compare", *files, *options)
    assert (status, "assumed" in err) == (0, False)
    descriptions = [row["description"] for row in json.loads(out)["tokenizers"]]
    assert descriptions == [unsplit.description, unsplit.description, tokenizer.description]
    assert "applies to none" in command("compare", *files, *options, "--transform", "caseops")[2]


def test_the_split_for_a_rank_file_of_ones_own_leaves_a_published_one_alone(tmp_path, monkeypatch):
    (tmp_path / "ranks").write_bytes(content := convert(bese.train("ab", 261), "tiktoken", "ours"))
    known = KnownRanks("ours", "o200k", {"endoftext": 300})
    monkeypatch.setitem(KNOWN_RANKS, hashlib.sha256(content).hexdigest()[:12], known)
    assert load_with_options_that_apply(tmp_path / "ranks", "none", None).split == "o200k"


@pytest.mark.parametrize(
    ("given", "output"), [(".", "vocab.json"), ("vocab.json", "merges.txt"), ("merges.txt", "config.json")]
)
def test_convert_does_not_replace_a_file_that_it_reads(tokenizer, command, tmp_path, given, output):
    model = json.loads(convert(tokenizer, "hf", "ours"))["model"]
    (tmp_path / "vocab.json").write_text(json.dumps(model["vocab"]))
    (tmp_path / "merges.txt").write_text("\n".join(map(" ".join, model["merges"])), "utf-8")
    (tmp_path / "config.json").write_text("{}")
    before = (tmp_path / output).read_bytes()
    status, _, err = command("convert", tmp_path / given, "--to", "lut", "-o", tmp_path / output)
    assert (status, "also an input" in err, (tmp_path / output).read_bytes()) == (2, True, before)


def mutations(content, count):
    rng = random.Random(0)
    for _ in range(count):
        at = rng.choice([rng.randrange(len(content)), rng.randrange(min(len(content), 500))])
        inserted = rng.choice(
            [b"", b"9", b"99999999999999999999", b"-", b'"', b"null", b"[", b"1.5", b"\xff", b"A"]
        )
        yield content[:at] + inserted + content[at + rng.choice([0, 1, 1, 4, len(content)]) :]


def check_fuzzed(content, path, count):
    refused = 0
    for mutated in mutations(content, count):
        path.write_bytes(mutated)
        try:
            loaded = bese.load(path)
        except bese.InputError as error:
            assert path.name in str(error)
            refused += 1
            continue
        with contextlib.suppress(bese.InputError):
            loaded.decode(loaded.encode("The nation 語"))
    assert refused > count / 10


@pytest.mark.filterwarnings("ignore::bese.BeseWarning")
def test_a_fuzzed_file_loads_or_is_refused(any_kind, tmp_path):
    check_fuzzed(any_kind.file_content, tmp_path / "fuzzed", 100)


@pytest.mark.filterwarnings("ignore::bese.BeseWarning")
@pytest.mark.parametrize("target", ["hf", "tiktoken"])
def test_a_fuzzed_foreign_file_loads_or_is_refused(tokenizer, tmp_path, target):
    check_fuzzed(convert(tokenizer, target, "ours"), tmp_path / "fuzzed", 200)


@pytest.mark.parametrize("name", ["bese/published_38.json", "sentencepiece/fineweb_1024_bpe.model"])
def test_a_fuzzed_published_file_loads_or_is_refused(test_data, tmp_path, name):
    check_fuzzed((test_data / name).read_bytes(), tmp_path / "fuzzed", 100)


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        (lambda tokenizer: bese.load(None), "the tokenizer is None"),
        (lambda tokenizer: tokenizer.decode(5), "ids is 5"),
        (lambda tokenizer: tokenizer.decode([[1], [2, 3]]), "ids is"),
        (lambda tokenizer: tokenizer.save(3), "path is 3"),
        (lambda tokenizer: tokenizer.encode_batch(None), "list of texts"),
        (lambda tokenizer: bese.train("text", special_tokens=None), "special_tokens"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(tokenizer, call, argument):
    with pytest.raises(bese.InputError, match=argument):
        call(tokenizer)


@pytest.mark.parametrize(
    ("name", "beside"), [("spiece.model", "tokenizer_config.json"), ("tokenizer.json", "config.json")]
)
def test_a_models_tokenizer_is_kept_under_any_usual_name(tokenizer, tmp_path, name, beside):
    tokenizer.save(tmp_path / name)
    (tmp_path / beside).write_text("{}")
    with pytest.raises(bese.InputError, match="the tokenizer of a model"):
        bese.train("ab", 261).save(tmp_path / name)


def test_extending_a_folder_does_not_replace_its_tokenizer(tokenizer, command, tmp_path):
    tokenizer.save(file := tmp_path / "base/tokenizer.json")
    (tmp_path / "text.txt").write_text("The nation")
    flags = "--extend", file.parent, "--vocab-size", tokenizer.vocab_size + 1, "-o", file
    status, _, err = command("train", tmp_path / "text.txt", *flags)
    assert (status, "also an input" in err, file.read_bytes()) == (2, True, tokenizer.file_content)
