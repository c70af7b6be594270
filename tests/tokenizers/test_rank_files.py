import base64
import json
import lzma
import pickle
import random

import pytest
from tiktoken_ext import openai_public

import bese
from bpe_fast.split import SPLITS
from tests.support import read_jsonl, unpack
from tests.tokenizers.peers import rank_file, tiktoken_encoding, write_json

pytestmark = pytest.mark.filterwarnings("error::bese.BeseWarning")
BYTES = {bytes([byte]): byte for byte in range(256)}


@pytest.fixture(scope="module")
def ranks(test_data, tmp_path_factory):
    """The published rank files, under names that say nothing."""
    files = {}
    for packed in test_data.glob("tokenizers/*.tiktoken.xz"):
        file = files[packed.name.partition(".")[0]] = tmp_path_factory.mktemp("ranks") / "tokenizer.model"
        file.write_bytes(lzma.decompress(packed.read_bytes()))
    return files


@pytest.mark.parametrize(("name", "tokens"), [("r50k", 345_642), ("cl100k", 329_871), ("o200k", 322_714)])
def test_openais_files_give_tiktokens_ids(ranks, name, tokens, fineweb, real_texts, monkeypatch):
    monkeypatch.setattr(
        openai_public, "load_tiktoken_bpe", lambda *_, **__: None
    )  # it would download the file
    definition, file = openai_public.ENCODING_CONSTRUCTORS[f"{name}_base"](), ranks[f"{name}_base"]
    peer = tiktoken_encoding(file.read_bytes(), definition["pat_str"], definition["special_tokens"])
    ours = bese.load(file)
    assert (ours.special_tokens, ours.vocab_size) == (definition["special_tokens"], peer.n_vocab)
    assert ours.bos_id == ours.eos_id == peer.eot_token
    texts = [*real_texts, "one<|endoftext|>two<|fim_middle|> <|endofprompt|>", "e\u0301 \n  "]
    assert unpack(*ours.encode_batch(texts)) == list(map(peer.encode_ordinary, texts))
    assert ours.encode(texts[-2], special_text="token") == peer.encode(texts[-2], allowed_special="all")
    assert len(ours.encode_batch(read_jsonl(fineweb))[0]) == tokens


def test_p50k_is_r50k_with_runs_of_spaces(ranks, tmp_path):
    spaces = rank_file({b" " * length: 50255 + length for length in range(2, 26)})
    (file := tmp_path / "ranks").write_bytes(ranks["r50k_base"].read_bytes() + spaces)
    ours, text = bese.load(file), "def f():\n        return" + " " * 40
    assert (ours.bos_id, ours.vocab_size) == (50256, 50281)
    assert ours.encode(text) == tiktoken_encoding(file.read_bytes(), SPLITS["gpt2"].pattern).encode(text)


def test_the_decode_command_refuses_an_id_that_the_vocabulary_skips(command, tmp_path):
    (file := tmp_path / "ranks").write_bytes(rank_file(BYTES | {b"ab": 300}))
    assert command("decode", file, "--split", "gpt2", "300", "257") == (0, "ab", "")
    status, out, err = command("decode", file, "--split", "gpt2", "300", "280")
    assert (status, out, "no token with id 280" in err) == (2, "", True)


def test_llama_3_has_tokens_that_no_merge_reaches(ranks, fineweb, real_texts):
    ours = pickle.loads(pickle.dumps(bese.load(ranks["llama3"].parent)))
    assert (ours.bos_id, ours.eos_id, ours.vocab_size) == (128000, 128001, 128256)
    assert ours.encode(" Việt Nam<|eot_id|>", special_text="token") == [101798, 31074, 128009]
    assert ours.decode([101798, 31074]) == " Việt Nam"
    peer = tiktoken_encoding(ranks["llama3"].read_bytes(), SPLITS["llama3"].pattern)
    assert unpack(*ours.encode_batch(real_texts)) == list(map(peer.encode_ordinary, real_texts))
    assert len(ours.encode_batch(read_jsonl(fineweb))[0]) == 326_307


def test_llama_4(models):
    ours = bese.load(models / "llama4")
    assert (ours.split, ours.bos_id, ours.eos_id, ours.vocab_size) == ("o200k", 200000, 200001, 202048)
    assert ours.encode("<|eot|><|image_start|><|reasoning_thinking_end|>", special_text="token") == [
        200008,
        200080,
        201143,
    ]


def test_tekken(models, real_texts):
    record, ours = json.loads((models / "tekken/tekken.json").read_bytes()), bese.load(models / "tekken")
    lines = "".join(f"{row['token_bytes']} {row['rank'] + 1000}\n" for row in record["vocab"][:130072])
    peer = tiktoken_encoding(lines.encode(), record["config"]["pattern"])
    assert unpack(*ours.encode_batch(real_texts)) == list(map(peer.encode_ordinary, real_texts))
    assert (ours.bos_id, ours.eos_id, ours.pad_id, ours.vocab_size) == (1, 2, 11, 131072)
    assert ours.encode("[INST]<SPECIAL_999>", special_text="token") == [3, 999]


def small_tekken():
    rows = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode()}
        for rank, token in enumerate([*BYTES, b"ab", b"cd"])
    ]
    config = {"pattern": SPLITS["tekken"].pattern, "default_vocab_size": 261, "default_num_special_tokens": 4}
    specials = [
        {"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>", "[THINK]"])
    ]
    return {"config": config, "vocab": rows, "special_tokens": specials}


def test_a_newer_tekken_file_lists_its_special_tokens(tmp_path):
    ours = bese.load(write_json(tmp_path / "tekken.json", small_tekken()))
    assert ours.encode("[THINK]abcd", special_text="token") == [3, 260, 103, 104]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda record: record["config"].update(pattern=r"\w+"), "its pattern"),
        (lambda record: record["config"].update(default_vocab_size=300), "ranks from 0 to 295"),
        (lambda record: record["vocab"][5].pop("token_bytes"), "base64 token_bytes"),
        (lambda record: record["special_tokens"].pop(1), "include <s>"),
    ],
)
def test_a_damaged_tekken_file_names_its_fault(tmp_path, edit, cause):
    edit(record := small_tekken())
    with pytest.raises(bese.InputError, match=cause):
        bese.load(write_json(tmp_path / "tekken.json", record))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_known_file_that_an_editor_saved(ranks, tmp_path, encoding):
    (tmp_path / "saved").write_text(ranks["r50k_base"].read_text() + "\n", encoding, newline="\r\n")
    assert bese.load(tmp_path / "saved").bos_id == 50256


def test_a_wrong_split_for_a_known_file_is_warned_of_and_survives_the_export(ranks, tmp_path):
    with pytest.warns(bese.BeseWarning, match="cl100k's rank file.*Leave out --split"):
        ours = bese.load(ranks["cl100k_base"], split="qwen2")
    ours.save(copy := tmp_path / f"tokenizer{ours.file_suffix}")
    assert (bese.load(copy).split, bese.load(copy).bos_id) == ("qwen2", 100257)


def test_an_unknown_file_is_refused_unless_it_is_given_a_split(tmp_path):
    (file := tmp_path / "mine.tiktoken").write_bytes(rank_file(BYTES) + b"= 256\n")
    with pytest.raises(bese.InputError, match="Give --split"):
        bese.load(file)
    bese.export(["a 1234"], bese.load(file, split="cl100k"), tmp_path / "shards")
    assert bese.verify(tmp_path / "shards", ["a 1234"], tokenizer=file).ok
    assert bese.load((tmp_path / "shards/tokenizer.json").rename(tmp_path / "any name")).split == "cl100k"
    assert bese.load(file, split="gpt2").special_tokens == {
        "<pad>": 257,
        "<bos>": 258,
        "<eos>": 259,
        "<unk>": 260,
    }


def test_ranks_in_any_order_give_tiktokens_ids(tmp_path):
    rng = random.Random(0)
    for _ in range(40):
        tokens = sorted({*BYTES, *(bytes(rng.choices(b"aab ", k=rng.randint(2, 5))) for _ in range(25))})
        content, split = (
            rank_file(dict(zip(tokens, rng.sample(range(400), len(tokens)), strict=True))),
            rng.choice(["none", "gpt2"]),
        )
        (tmp_path / "random").write_bytes(content)
        texts = ["".join(rng.choices("aab ", k=rng.choice([3, 5, 20, 200]))) for _ in range(40)]
        peer = tiktoken_encoding(content, SPLITS[split].pattern)
        assert unpack(*bese.load(tmp_path / "random", split=split).encode_batch(texts)) == list(
            map(peer.encode_ordinary, texts)
        )


@pytest.mark.parametrize(
    ("last_lines", "cause"),
    [
        (b"YWI 256\n", "line 257 is not base64"),
        (b"\r\nYWI= x\n", "line 258 is not base64"),
        (b"YWI= 1234567890", "line 257 is not base64"),
        (b"YWI= 255", "two lines have the rank 255"),
        (b"YWI= 256\nYWI= 257", "ranks 256 and 257 have the same token"),
        (b"YWI= 3000000", "the limit is"),
        (b"YWFh" * 700 + b" 256", "longer than the limit"),
    ],
)
def test_a_damaged_rank_file_names_its_fault(tmp_path, last_lines, cause):
    (tmp_path / "damaged").write_bytes(rank_file(BYTES) + last_lines)
    with pytest.raises(bese.InputError, match=cause):
        bese.load(tmp_path / "damaged", split="gpt2")
