import base64
import io
import json
import lzma
import os
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece
import tiktoken

import bese
from bese.tokenizers.conversion import convert
from bpe_fast.split import SPLITS
from tests.support import prose, unpack
from tests.tokenizers import peers
from tests.tokenizers.peers import run_with_old_library

EDGES = ["1234567 \n", "a \n \n", "  \n x", "it'S<bos> <|endoftext|>", ""]
LIBRARY = """
import json, sys, tokenizers
assert tokenizers.__version__.startswith(sys.argv[2]), tokenizers.__version__
tokenizer = tokenizers.Tokenizer.from_file(sys.argv[1])
tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
print(json.dumps([list(map(int, row.ids)) for row in tokenizer.encode_batch(json.load(sys.stdin))]))
"""


@pytest.fixture(scope="module")
def corpus(web, multilingual):
    return web[::4] + multilingual[::2] + EDGES


@pytest.fixture(scope="module", params=["gpt2", "cl100k", "none"])
def trained(request, web, multilingual):
    return bese.train(web[:300] + multilingual[::9], 2000, split=request.param, special_tokens=["<|user|>"])


def library_ids(file, texts, version):
    environment = dict(os.environ)
    if version == "0.23":
        environment["PYTHONPATH"] = os.environ.get("BESE_TEST_OLD_TOKENIZERS") or pytest.skip(
            "set BESE_TEST_OLD_TOKENIZERS to a folder that holds tokenizers 0.23, as `make test` does"
        )
    command = [sys.executable, "-c", LIBRARY, file, version]
    done = subprocess.run(command, input=json.dumps(texts), env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("version", ["1.0", "0.23"])
def test_hugging_face_gives_the_same_ids(trained, corpus, tmp_path, version):
    file = tmp_path / "tokenizer.json"
    file.write_bytes(convert(trained, "hf", "ours"))
    ours = unpack(*trained.encode_batch(corpus))
    assert library_ids(file, corpus, version) == ours
    assert unpack(*bese.load(file).encode_batch(corpus)) == ours


@pytest.mark.parametrize("split", ["gpt2", "cl100k", "none"])
def test_tiktoken_gives_the_same_ids(corpus, tmp_path, split):
    ours, file = bese.train(corpus[::10], 2000, split=split), tmp_path / "ours.tiktoken"
    file.write_bytes(convert(ours, "tiktoken", "ours"))
    ranks = {
        base64.b64decode(token): int(rank) for token, rank in map(bytes.split, file.read_bytes().splitlines())
    }
    peer = tiktoken.Encoding("ours", pat_str=SPLITS[split].pattern, mergeable_ranks=ranks, special_tokens={})
    expected, loaded = peer.encode_ordinary_batch(corpus, num_threads=2), bese.load(file, split=split)
    assert unpack(*ours.encode_batch(corpus)) == unpack(*loaded.encode_batch(corpus)) == expected
    bese.export(corpus[:50], loaded, tmp_path / "shards")
    assert loaded.bos_id == 1
    assert bese.load(next(tmp_path.glob("shards/tokenizer*"))).split == split


@pytest.mark.parametrize("split", [name for name in SPLITS if name not in ("gpt2", "cl100k", "none")])
def test_every_other_split_converts_to_both(real_texts, tmp_path, split):
    texts = real_texts[::3] + EDGES
    ours = bese.train(texts, 700, split=split)
    (file := tmp_path / "tokenizer.json").write_bytes(convert(ours, "hf", "ours"))
    expected, loaded = unpack(*ours.encode_batch(texts)), bese.load(file)
    assert peers.library_ids(file, texts) == expected
    assert (loaded.split, loaded.merges) == (split, ours.merges)
    peer = peers.tiktoken_encoding(convert(ours, "tiktoken", "ours"), SPLITS[split].pattern)
    assert list(map(peer.encode_ordinary, texts)) == expected


def test_llama_3_converts_with_its_whole_pieces_and_special_tokens(test_data, real_texts, tmp_path):
    ranks = lzma.decompress((test_data / "tokenizers/llama3.tiktoken.xz").read_bytes())
    (tmp_path / "ranks").write_bytes(ranks)
    ours, texts = bese.load(tmp_path / "ranks"), [*real_texts, " Việt Nam<|eot_id|><|end_of_text|>"]
    (file := tmp_path / "tokenizer.json").write_bytes(convert(ours, "hf", "ours"))
    expected, loaded = unpack(*ours.encode_batch(texts, special_text="token")), bese.load(file)
    assert peers.library_ids(file, texts, "token") == expected
    assert unpack(*loaded.encode_batch(texts, special_text="token")) == expected
    assert (loaded.description, loaded.specials) == (ours.description, ours.specials)
    with pytest.warns(bese.BeseWarning, match="cannot hold special tokens"):
        assert convert(loaded, "tiktoken", "loaded") == ranks


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"normalizer": {"type": "NFC"}}, "transform"),
        ({"lacking": "x"}, "lacks 1"),
        ({"added": [{"content": "  "}]}, "added tokens"),
    ],
)
def test_what_a_rank_file_cannot_hold_of_a_tokenizer_json_is_refused(tmp_path, fields, reason):
    loaded = bese.load(peers.write_json(tmp_path / "tokenizer.json", peers.byte_level_file(**fields)))
    assert convert(loaded, "hf", "loaded") == loaded.file_content
    with pytest.raises(bese.InputError, match=reason):
        convert(loaded, "tiktoken", "loaded")


@pytest.mark.parametrize(
    ("options", "target", "reason"),
    [
        ({"alphabet": "bese"}, "hf", "cannot express its alphabet"),
        ({"model": "wordpiece"}, "tiktoken", "longest match"),
        ({"model": "sp-bpe"}, "hf", "cannot give the ids"),
        ({"model": "wordpiece"}, "hf", "refuses bytes"),
        ({}, "sentencepiece", "no gpt2 split.*--whole-characters"),
    ],
)
def test_what_a_format_cannot_express_is_refused(options, target, reason):
    with pytest.raises(bese.InputError, match=reason):
        convert(bese.train(prose(20), 310, **options), target, "ours")


def test_the_lut_has_the_challenges_layout(tokenizer):
    lut = np.load(io.BytesIO(convert(tokenizer, "lut", "ours.json")))
    assert (lut["format_version"], lut["vocab_size"], lut["source_model_name"]) == (1, 320, "ours.json")
    assert [lut[name].dtype for name in ("base_bytes", "has_leading_space", "is_boundary_token")] == [
        "i2",
        "?",
        "?",
    ]
    assert lut["base_bytes"].tolist() == [len(tokenizer.decode_bytes([token])) for token in range(320)]
    with pytest.raises(bese.InputError, match="int16"):
        convert(bese.train("a" * 2**16, 276), "lut", "run.json")


def test_the_challenges_recipe_gives_a_model_that_its_scripts_read():
    ours = bese.train(prose(40), 330, model="sp-bpe", recipe="challenge")
    model = sentencepiece.SentencePieceProcessor(model_proto=convert(ours, "sentencepiece", "ours"))
    assert model.encode("The\n\nnation 1961") == ours.encode("The\n\nnation 1961")
    assert ours.decode(ours.encode("The\n\nnation")) == "The nation"
    assert "19" not in "|".join(ours.vocab[260:])
    assert not ours.lossless


AUTO_TOKENIZER = """
import transformers
rows = []
for folder in given["folders"]:
    auto = transformers.AutoTokenizer.from_pretrained(folder)
    batch = auto(given["texts"], padding=True, add_special_tokens=False)
    rows.append([batch["input_ids"], auto.bos_token_id, auto.eos_token_id, len(auto)])
print(json.dumps(rows))
"""


def test_transformers_loads_our_ids_special_tokens_and_padding(models, test_data, command, tmp_path):
    sources = [models / "gpt2", models / "t5-small", test_data / "sentencepiece/fineweb_1024_bpe.model"]
    for model in "bpe", "sp-bpe", "unigram":
        sources.append(tmp_path / f"{model}.json")
        bese.train(prose(20), 320, model=model, special_tokens=["<|user|>"]).save(sources[-1])
    folders = [str(tmp_path / str(number)) for number in range(len(sources))]
    for source, folder in zip(sources, folders, strict=True):
        assert command("convert", source, "--to", "transformers", "-o", folder)[0] == 0
    texts = [*prose(3, seed=4), " a <|user|> said  so\n", "誰"]
    results = run_with_old_library(AUTO_TOKENIZER, {"folders": folders, "texts": texts})
    for source, folder, result in zip(sources, folders, results, strict=True):
        for ours in bese.load(source), bese.load(folder):
            rows = [ours.encode(text, special_text="token") for text in texts]
            pad = ours.eos_id if ours.pad_id is None else ours.pad_id
            padded = [row + [pad] * (max(map(len, rows)) - len(row)) for row in rows]
            assert result == [padded, ours.bos_id, ours.eos_id, ours.vocab_size], source


def test_a_folder_for_transformers_is_refused_for_our_own_stages_and_replaces_nothing(
    tokenizer, command, tmp_path
):
    bese.train(prose(5), 280, transform="case").save(tmp_path / "case.json")
    status, _, error = command(
        "convert", tmp_path / "case.json", "--to", "transformers", "-o", tmp_path / "out"
    )
    assert status == 2 and "case transform" in error and not (tmp_path / "out").exists()
    tokenizer.save(tmp_path / "plain.json")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/added_tokens.json").write_text('{"old": 320}')
    arguments = "convert", tmp_path / "plain.json", "--to", "transformers", "-o", tmp_path / "out"
    assert (
        command(*arguments)[0] == 2 and command(*arguments, "--overwrite")[0] == command(*arguments)[0] == 0
    )
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "tokenizer.json",
        "tokenizer_config.json",
    ]
