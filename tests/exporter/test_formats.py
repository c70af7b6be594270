"""Every shard format must give its trainer the right ids, and keep all that the challenge's format has."""

import contextlib
import itertools
import json
import random
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bese
from bese.exporter import appending
from bese.formats.shard import open_shard
from bese.formats.shard_formats import base, datatrove, megatron
from bese.shards.dataset import open_dataset
from bese.shards.layout import Marks
from bese.shards.token_stream import TokenStream
from tests.exporter import trainers
from tests.exporter.test_resume import failing, small_chunks
from tests.exporter.trainers import cut_into
from tests.support import prose, read_corpus, without_manifest, write_shard
from tests.verifier.entry import codes

FORMATS = ["golf", "llmc", "nanogpt", "megatron", "datatrove"]
FROZEN = Path(__file__).parents[1] / "fixtures"

pytestmark = pytest.mark.filterwarnings("ignore:the last .* shard", "ignore:--shard-tokens has no effect")


@pytest.fixture(scope="module")
def corpus(documents):
    return ["", *documents[:6], "", "", *documents[6:12], ""]


@pytest.fixture(scope="module")
def large():
    """Its last special token has an id above 65,535."""
    return bese.train("ab", 260 + 2**16, special_tokens=[f"<{number}>" for number in range(2**16)])


def marked(tokenizer, texts, shard_format, eos=False, **options):
    opening = [tokenizer.bos_id] * (shard_format in ("golf", "llmc"))
    closing = [tokenizer.eos_id] * (eos or not opening)
    return [[*opening, *tokenizer.encode(text, **options), *closing] for text in texts]


def flat(lists):
    return list(itertools.chain(*lists))


@pytest.mark.parametrize("eos", [False, True])
@pytest.mark.parametrize("shard_format", FORMATS)
def test_a_trainer_reads_the_ids_and_we_read_them_back(tokenizer, corpus, tmp_path, shard_format, eos):
    bese.export(corpus, tokenizer, tmp_path, 4, **cut_into(400, shard_format), eos=eos)
    for split, texts in ("val", corpus[:4]), ("train", corpus[4:]):
        expected = flat(marked(tokenizer, texts, shard_format, eos))
        assert trainers.read_tokens(shard_format, tmp_path, split) == expected
    report = bese.verify(tmp_path, corpus, strict=True)
    assert (report.ok, report.lossless, report.splits["train"].documents) == (True, True, len(corpus) - 4)
    assert bese.verify(tmp_path, strict=True).ok
    assert "wrong_text" in codes(bese.verify(tmp_path, [text.replace("e", "a") for text in corpus]))
    assert read_corpus(tmp_path) == [text.encode() for text in corpus]

    (tmp_path / "manifest.json").unlink()  # Now they are as another program would have left them.
    assert bese.verify(tmp_path, corpus, tokenizer=tokenizer, strict=True).splits == report.splits
    assert bese.verify(tmp_path, corpus, lut=tmp_path / "byte_table.npz", strict=True).ok
    assert read_corpus(tmp_path, source_tokenizer=str(tmp_path / "tokenizer.json")) == [
        text.encode() for text in corpus
    ]


def test_the_indexes_hold_whole_documents(tokenizer, corpus, tmp_path):
    expected = marked(tokenizer, corpus, "megatron")
    with contextlib.ExitStack() as stack:
        for module in base, megatron, datatrove:
            stack.enter_context(mock.patch.object(module, "INDEX_STEP", 3))
        for name in "megatron", "datatrove":
            bese.export(corpus, tokenizer, tmp_path / name, **cut_into(200, name))
            assert bese.verify(tmp_path / name, corpus, strict=True).ok
    assert trainers.read_megatron(tmp_path / "megatron", "train") == expected
    files = trainers.read_datatrove(tmp_path / "datatrove", "train")
    assert flat(files) == expected and max(map(len, expected)) > 200
    for file, following in itertools.pairwise(files):
        assert len(flat(file)) <= 200 or len(file) == 1
        assert len(flat(file)) + len(following[0]) > 200


@pytest.mark.parametrize("shard_format", ["llmc", "megatron", "datatrove"])
def test_a_large_vocabulary_gets_32_bit_ids(large, tmp_path, shard_format):
    corpus = ["ab<65535>", "<65534>b"]
    manifest = bese.export(corpus, large, tmp_path, 1, special_text="token", shard_format=shard_format)
    expected = flat(marked(large, corpus[1:], shard_format, special_text="token"))
    assert trainers.read_tokens(shard_format, tmp_path, "train") == expected and max(expected) > 2**16
    assert manifest["layout"]["id_type"][-2:] == "32"
    assert bese.verify(tmp_path, corpus, tokenizer=large, strict=True).lossless
    with pytest.raises(bese.InputError, match=f"reads no {shard_format} shards of u?int32 ids"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("shard_format", ["golf", "nanogpt"])
def test_a_16_bit_format_refuses_it_before_any_work(large, tmp_path, shard_format):
    with pytest.raises(bese.InputError, match=r"65,536.*--shard-format.*llmc, megatron, datatrove"):
        bese.export("text", large, tmp_path / "out", shard_format=shard_format)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("size", "width"), [(65_499, 2), (65_500, 4)])
def test_megatrons_own_threshold(size, width):
    assert megatron.MegatronFormat().id_type(size).itemsize == width


def test_train_gpt_reads_llmc_shards_with_eos(tokenizer, corpus, tmp_path):
    bese.export(corpus, tokenizer, tmp_path, 4, shard_format="llmc", eos=True)
    assert open_dataset(tmp_path).validation_bytes == len("".join(corpus[:4]).encode())


@pytest.mark.parametrize("shard_format", FORMATS[2:])
def test_train_gpt_refuses_a_format_by_name(tokenizer, corpus, tmp_path, shard_format):
    bese.export(corpus, tokenizer, tmp_path, 4, shard_format=shard_format)
    with pytest.raises(bese.InputError, match=f"reads no {shard_format} shards.*bese export"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(("owner", "name"), [(appending, "write_at"), (Path, "replace")])
@pytest.mark.parametrize("shard_format", FORMATS[2:])
def test_an_interrupt_at_any_write_or_rename_is_made_good(tokenizer, tmp_path, shard_format, owner, name):
    corpus = prose(60)
    settings = {"val_docs": 15, "threads": 1, **cut_into(4000, shard_format)}
    bese.export(corpus, tokenizer, tmp_path / "whole", **settings)
    with small_chunks(6000):
        for call in itertools.count():
            folder = tmp_path / str(call)
            with failing(owner, name, call) as failed:
                bese.export(corpus, tokenizer, folder, **settings)
            if not failed:
                break
            assert not (folder / "manifest.json").exists()
            bese.export(corpus, tokenizer, folder, **settings)
            assert trainers.tree(folder) == trainers.tree(tmp_path / "whole")
    assert call > 4


def test_one_format_replaces_another_only_when_asked(tokenizer, corpus, tmp_path):
    bese.export(corpus, tokenizer, tmp_path / "out", 4, eos=True)
    with pytest.raises(bese.InputError, match="made with --eos"):
        bese.export(corpus, tokenizer, tmp_path / "out", 4)
    for before, name in itertools.pairwise([*FORMATS, "golf"]):
        with pytest.raises(bese.InputError, match=f"--shard-format {before} instead of {name}"):
            bese.export(corpus, tokenizer, tmp_path / "out", 4, shard_format=name)
        for folder in "out", name:
            bese.export(corpus, tokenizer, tmp_path / folder, 4, shard_format=name, overwrite=True)
        assert trainers.tree(tmp_path / "out") == trainers.tree(tmp_path / name)


@pytest.mark.parametrize(
    ("shard_format", "name"),
    [
        ("nanogpt", "train.bin"),
        ("megatron", "fineweb_val.idx"),
        ("datatrove", "val/a.ds"),
        ("datatrove", "train"),
    ],
)
def test_another_programs_files_are_never_replaced(tokenizer, tmp_path, shard_format, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(bese.InputError, match=f"{name}.*did not write"):
        bese.export("text", tokenizer, tmp_path, shard_format=shard_format, overwrite=True)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("shard_format", FORMATS[2:])
def test_a_change_to_any_file_is_found(tokenizer, corpus, tmp_path, shard_format):
    bese.export(corpus, tokenizer, tmp_path, shard_format=shard_format)
    rng, files = random.Random(0), trainers.tree(tmp_path)
    for name in sorted(name for name in files if "train" in name and files[name]):
        content = files[name]
        places = [*range(min(len(content), 40)), *rng.choices(range(len(content)), k=15), len(content) - 1]
        changed = [
            content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :] for at in places[::2]
        ]
        for damaged in [*changed, content[:-1], content[:-8], content + bytes(8), b""]:
            (tmp_path / name).write_bytes(damaged)
            with contextlib.suppress(bese.InputError):
                assert not bese.verify(tmp_path, threads=1).ok
            with pytest.raises(bese.InputError, match="damaged or missing"):
                bese.export(corpus, tokenizer, tmp_path, threads=1, shard_format=shard_format)
        (tmp_path / name).write_bytes(content)


def test_megatrons_own_output_has_sentences_and_empty_documents(tokenizer, corpus, tmp_path, command):
    documents = [[ids[:5], [*ids[5:], 2]] if (ids := tokenizer.encode(text)) else [] for text in corpus]
    trainers.write_megatron(tmp_path / "books_text_document", documents)
    report = bese.verify(tmp_path, corpus, tokenizer=tokenizer, strict=True)
    assert (report.ok, report.splits["train"].exact_documents) == (True, len(corpus))
    facts = json.loads(command("inspect", tmp_path, "--json")[1])
    assert facts["splits"]["train"]["documents"] == len(corpus)
    assert facts["layout"] == {"shard_format": "megatron", "id_type": "int32"}
    trainers.write_megatron(tmp_path / "books_text_document", [[[7, -1]]])
    assert "id_out_of_range" in codes(bese.verify(tmp_path, tokenizer=tokenizer))


@given(
    st.lists(st.lists(st.just(7), max_size=3), min_size=1, max_size=12),
    st.sampled_from([Marks(1), Marks(1, 2), Marks(eos=2), Marks(1, 1)]),
    st.integers(1, 9),
)
def test_blocks_of_any_size_find_the_same_documents(tmp_path_factory, documents, marks, size):
    with_bos = [[1, *document] for document in documents]
    ids, _ = marks.replace_bos(np.array(flat(with_bos)), np.cumsum([0, *map(len, with_bos)]))
    stream = TokenStream([open_shard(write_shard(tmp_path_factory.getbasetemp() / "blocks.bin", ids))], marks)
    found = []
    for block in stream.blocks(size):
        ids, offsets = marks.strip(*block.documents(block.read())[:2])
        found += [ids[start:stop].tolist() for start, stop in itertools.pairwise(offsets)]
    assert (found, stream.count_documents()) == (documents, len(documents))


@pytest.mark.parametrize(
    ("tokens", "shard_tokens", "expected"),
    [(2118, 1000, [1000, 559, 559]), (2500, 1000, [1000, 1000, 500]), (118, 1000, [118])],
)
def test_a_short_last_llmc_shard_is_evened_out(tokenizer, tmp_path, tokens, shard_tokens, expected):
    corpus = ["".join(random.Random(0).choices("#$%&", k=tokens - 1))]
    manifest = bese.export(corpus, tokenizer, tmp_path, shard_tokens=shard_tokens, shard_format="llmc")
    assert [shard["tokens"] for shard in manifest["splits"]["train"]["shards"]] == expected
    assert trainers.read_tokens("llmc", tmp_path, "train") == flat(marked(tokenizer, corpus, "llmc"))
    assert bese.verify(tmp_path, corpus, strict=True).ok
    assert (
        bese.export(corpus, tokenizer, tmp_path, shard_tokens=shard_tokens, shard_format="llmc") == manifest
    )


def test_a_shard_size_is_refused_where_a_split_is_one_file(tokenizer, tmp_path):
    with pytest.raises(bese.InputError, match="Leave out --shard-tokens"):
        bese.export("text", tokenizer, tmp_path, shard_tokens=10, shard_format="nanogpt")


@pytest.mark.parametrize("name", [*FORMATS[1:], "caseops"])
def test_a_frozen_export_with_a_version_2_manifest(tmp_path, name):
    """Never regenerate these fixtures."""
    frozen, corpus = FROZEN / "exports_v2" / name, FROZEN / "corpus.jsonl"
    report = bese.verify(frozen, corpus, strict=True)
    assert (report.ok, report.lossless, report.splits["val"].counted_bytes) == (True, True, 250)
    folder = shutil.copytree(frozen, tmp_path / "out")
    (folder / "manifest.json").rename(folder / "manifest.json.partial")
    options = {} if name == "caseops" else {"shard_format": name, "eos": True}
    bese.export(corpus, frozen / "tokenizer.json", folder, 1, **options)
    assert without_manifest(trainers.tree(folder)) == without_manifest(trainers.tree(frozen))
    assert bese.verify(folder, corpus, strict=True).splits == report.splits


def test_the_command_writes_and_describes_a_format(tokenizer, corpus, tmp_path, command):
    tokenizer.save(tmp_path / "ours.json")
    (tmp_path / "a.txt").write_text(corpus[1])
    arguments = [tmp_path / "a.txt", "--tokenizer", tmp_path / "ours.json", "--val-docs", "0"]
    status, out, _ = command("export", *arguments, "-o", tmp_path / "a\x1b[2J", "--shard-format", "Megatron")
    assert status == 0 and "megatron shards of uint16 ids. EOS (id 2)" in out and "a\\x1b[2J" in out
    assert "megatron shards" in command("inspect", tmp_path / "a\x1b[2J")[1]
    command("export", *arguments, "-o", tmp_path / "llmc", "--shard-format", "llmc", "--eos")
    assert trainers.read_llmc(tmp_path / "llmc", "train") == [1, *tokenizer.encode(corpus[1]), 2]
