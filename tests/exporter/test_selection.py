"""Which documents are validation, in `export`, `train` and `verify`."""

import itertools
import json
import shutil
from dataclasses import replace

import pytest

import bese
from bese.corpus import selection
from tests.support import prose, read_corpus, read_jsonl, run_bese, write_jsonl


def splits_of(folder):
    """The validation and the training documents, as the shards decode."""
    count = json.loads((folder / "manifest.json").read_text())["splits"]["val"]["documents"]
    texts = [text.decode() for text in read_corpus(folder)]
    return texts[:count], texts[count:]


def write_files(folder, names):
    """Give each file its own documents. Return them by name."""
    documents = {name: prose(30, seed=100 + number) for number, name in enumerate(names)}
    for name, texts in documents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(folder / name, texts)
    return documents


@pytest.mark.parametrize(
    ("train", "val", "left_out"),
    [
        (["train.jsonl"], ["validation.jsonl"], ["test.jsonl"]),
        (["Train.JSONL"], ["TEST.jsonl"], []),
        (
            ["c4-train.00000-of-00002.json", "c4-train.00001-of-00002.json"],
            ["c4-validation.00000-of-00001.json"],
            [],
        ),
        (["extra.jsonl", "my_train.jsonl"], ["dev.jsonl"], []),
        (["train/0.jsonl", "train/blood_test.jsonl", "train/z.jsonl"], ["valid/0.jsonl"], ["test/0.jsonl"]),
        (["de/trainSet.jsonl", "en/trainSet.jsonl"], ["de/valSet.jsonl", "en/valSet.jsonl"], []),
    ],
)
def test_files_named_for_splits(tokenizer, tmp_path, train, val, left_out):
    data, names = tmp_path / "data", sorted(train + val + left_out)
    documents = write_files(data, names)
    expected = tuple([text for name in part for text in documents[name]] for part in (val, train))
    for number, listed in enumerate([data, bese.Location(f"{data}/**"), [data / name for name in names]]):
        bese.export(listed, tokenizer, tmp_path / str(number))
        assert splits_of(tmp_path / str(number)) == expected
        assert bese.verify(tmp_path / str(number), data, strict=True).ok
    assert bese.train(data, 280).merges == bese.train(expected[1], 280).merges


def test_articles_that_mention_a_split_are_ordinary(tokenizer, tmp_path):
    names = ["Blood test.jsonl", "Train station.jsonl", "a.jsonl", "b.jsonl", "dev/c.jsonl", "e.jsonl"]
    write_files(tmp_path / "data", names)
    manifest = bese.export(tmp_path / "data", tokenizer, tmp_path / "out")
    assert (manifest["selection"]["validation"], sum(map(len, splits_of(tmp_path / "out")))) == ("share", 180)


def test_a_validation_corpus_is_whole_and_never_trained_on(tokenizer, tmp_path, command):
    documents = write_files(tmp_path / "data", ["a.jsonl", "held.jsonl"])
    data, held, out = tmp_path / "data", tmp_path / "data/held.jsonl", tmp_path / "out"
    assert (
        command("train", data, "--val-corpus", held, "--vocab-size", 280, "-o", tmp_path / "t.json")[0] == 0
    )
    assert bese.load(tmp_path / "t.json").merges == bese.train(documents["a.jsonl"], 280).merges
    assert (
        command("export", data, "--val-corpus", held, "--tokenizer", tmp_path / "t.json", "-o", out)[0] == 0
    )
    assert splits_of(out) == (documents["held.jsonl"], documents["a.jsonl"])
    report = bese.verify(out, data, val_corpus=held, strict=True)
    assert (report.ok, report.validation_in_tokenizer) == (True, 0)
    assert not bese.verify(out, data, val_corpus=documents["held.jsonl"][1:]).ok
    with pytest.raises(bese.InputError, match="--val-corpus"):
        bese.verify(out, data)
    with pytest.raises(bese.InputError, match="Give one"):
        bese.export(data, tokenizer, tmp_path / "both", 3, val_corpus=held)


def test_text_files_of_any_size_give_a_twentieth(tokenizer, tmp_path):
    texts = {"large.txt": "\n\n".join(prose(3000)), "small.txt": "\n\n".join(prose(25, seed=5))}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    for number, names in enumerate([["large.txt", "small.txt"], ["small.txt", "large.txt"]]):
        corpus = [tmp_path / name for name in names]
        manifest = bese.export(corpus, tokenizer, tmp_path / str(number))
        val, train = (manifest["splits"][name]["source_bytes"] for name in ("val", "train"))
        assert 0.04 < val / (val + train) < 0.11 and val + train == len("".join(texts.values()).encode())
        assert all(manifest["selection"]["heads"]) and bese.verify(tmp_path / str(number), corpus).ok


@pytest.mark.parametrize(("weights", "heads"), [(None, (50, 150)), ([3, 1], (150, 50)), ([0, 1], (0, 150))])
def test_each_source_gives_its_share_of_validation(tokenizer, tmp_path, weights, heads):
    corpus = [
        write_jsonl(tmp_path / f"{size}.jsonl", prose(size, seed=size, words=20)) for size in (1000, 3000)
    ]
    found = bese.export(corpus, tokenizer, tmp_path / "out", weights=weights)["selection"]["heads"]
    assert found == pytest.approx(heads, rel=0.15)
    assert (
        splits_of(tmp_path / "out")[0]
        == read_jsonl(corpus[0])[: found[0]] + read_jsonl(corpus[1])[: found[1]]
    )


def test_first_documents_may_span_sources(tokenizer, tmp_path):
    first, second = write_files(tmp_path, ["a.jsonl", "b.jsonl"]).values()
    bese.export([tmp_path / "a.jsonl", tmp_path / "b.jsonl"], tokenizer, tmp_path / "out", 35)
    assert splits_of(tmp_path / "out") == (first + second[:5], second[5:])
    assert bese.verify(tmp_path / "out", bese.Location(f"{tmp_path}/*.jsonl"), strict=True).ok


def test_many_sources_count_as_one(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "MAX_SOURCES", 2)
    documents = write_files(tmp_path, ["a.jsonl", "b.jsonl", "c.jsonl"])
    corpus = [tmp_path / name for name in documents]
    assert len(bese.export(corpus, tokenizer, tmp_path / "out")["sources"]) == 1
    assert [*itertools.chain(*splits_of(tmp_path / "out"))] == [*itertools.chain(*documents.values())]
    assert bese.verify(tmp_path / "out", corpus, strict=True).ok


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        (["one", "two"], {"val_docs": 3}, "only 2 documents"),
        (["long " * 500, "short"], {}, "more than half"),
        (["same", "same\n", " same"], {"val_docs": 1}, "every training document"),
        (["one", "a longer one"], {"val_docs": 1, "max_tokens": 2}, "--max-tokens"),
        (["one", "two"], {"weights": [1, 2]}, "2 numbers for 1 source"),
        (["one", "two"], {"weights": [float("nan")]}, "a number from 0 on"),
        (["one", "two"], {"leaks": "ignore"}, "drop"),
    ],
)
def test_a_selection_that_cannot_work_is_refused_and_leaves_nothing(
    tokenizer, tmp_path, texts, options, cause
):
    corpus = write_jsonl(tmp_path / "a.jsonl", texts)
    with pytest.raises(bese.InputError, match=cause):
        bese.export(corpus, tokenizer, tmp_path / "out", **options)
    assert bese.export(corpus, tokenizer, tmp_path / "out", 0)["splits"]["train"]["documents"] == len(texts)


def test_the_challenges_corpus_stays_as_published_under_any_name(tokenizer, test_data, tmp_path):
    model = str(test_data / "sentencepiece/fineweb_1024_bpe.model")
    start = [text.decode() for text in read_corpus(test_data / "baseline", source_tokenizer=model)]
    sample = write_jsonl(tmp_path / "sample.jsonl", start)
    texts = [*start[:2], *(f"document {number}" for number in range(50_100)), start[1]]
    corpus = write_jsonl(tmp_path / "renamed.jsonl", texts)
    manifest = bese.export(corpus, tokenizer, tmp_path / "file")
    assert [split["documents"] for split in manifest["splits"].values()] == [50_000, 103]
    for source in corpus, None:
        report = bese.verify(tmp_path / "file", source)
        assert (report.ok, report.validation_in_training) == (True, 1) and "published" in report.to_text()
    flags = "--tokenizer", tmp_path / "file/tokenizer.json", "-o", tmp_path / "piped"
    assert run_bese("export", "-", *flags, input=corpus.read_bytes()).returncode == 0
    assert json.loads((tmp_path / "piped/manifest.json").read_text())["splits"] == manifest["splits"]
    assert bese.export(tmp_path / "file", tokenizer, tmp_path / "again")["splits"] == manifest["splits"]
    assert bese.export(corpus, tokenizer, tmp_path / "shuffled", shuffle=0)["dropped"]["leaks"] == 1
    assert bese.export(sample, tokenizer, tmp_path / "sample")["selection"]["validation"] == "share"
    with pytest.raises(bese.InputError, match="has 108 documents"):
        bese.export(
            bese.Location(shutil.copy(sample, tmp_path / "docs_selected.jsonl")), tokenizer, tmp_path / "cut"
        )


def test_a_tokenizer_learns_neither_validation_nor_its_copies(tmp_path):
    val, train = prose(5, seed=1), prose(50, seed=2)
    leaky = [*val, *train, val[0] + "\n", f"zzzz zzzz zzzz {val[1]} zzzz zzzz"]
    assert bese.train(leaky, 300, val_docs=5).merges == bese.train(train, 300).merges


@pytest.mark.parametrize("sample", [0, 256])
def test_export_takes_the_split_that_the_tokenizer_held_out_or_refuses(tmp_path, monkeypatch, sample):
    corpus = write_jsonl(tmp_path / "a.jsonl", prose(400))
    other = write_jsonl(tmp_path / "b.jsonl", prose(400, seed=1))
    monkeypatch.setattr("bese.tokenizer_training.text.KEPT_HASHES", sample)  # A large corpus's sample misses.

    def heads(tokenizer, sources):
        return bese.export(sources, tokenizer, tmp_path / "out", overwrite=True)["selection"]["heads"]

    default = bese.train(corpus, 270)
    assert heads(default, corpus) == [default.provenance.held_out.documents]
    assert bese.verify(tmp_path / "out", corpus).validation_in_tokenizer == 0
    assert heads(bese.train(corpus, 270, val_docs=3), corpus) == [3]
    assert heads(bese.train(corpus, 270, val_docs=3), [other, corpus]) == [0, 3]
    lopsided = bese.train([corpus, other], 270, weights=[9, 1])
    assert heads(lopsided, [corpus, other]) == [part.documents for part in lopsided.provenance.held_out_parts]
    assert heads(bese.train(other, 270, val_docs=0), corpus) == [default.provenance.held_out.documents]
    for sources in corpus, [other, corpus]:
        with pytest.raises(bese.InputError, match="tokenizer learned from"):
            heads(bese.train(read_jsonl(corpus), 270), sources)


def test_a_text_that_the_tokenizer_learned_whole_is_not_cut_for_validation(tmp_path):
    files = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for seed, file in enumerate(files):
        file.write_text("\n\n".join(prose(100 + 900 * seed, seed)))
    with pytest.raises(bese.InputError, match="tokenizer learned from"):
        bese.export(files, bese.train(files[0], 270, val_docs=0), tmp_path / "out")
    tokenizer = bese.train(files[0], 270)
    heads = bese.export(files, tokenizer, tmp_path / "out")["selection"]["heads"]
    assert 0 < heads[0] <= tokenizer.provenance.held_out.documents


def test_weights_are_the_shares_of_a_tokenizers_sample(tmp_path):
    corpus = [
        write_jsonl(tmp_path / f"{word}.jsonl", [f"{number} {(word + ' ') * 20}" for number in range(count)])
        for word, count in (("xy", 2000), ("qz", 400))
    ]

    def first_word(**options):
        pieces = bese.train(corpus, 262, val_docs=0, **options).vocab
        return "xy" if {"x", "y"} & set(pieces[260]) else "qz"

    assert (first_word(), first_word(weights=[1, 1.1]), first_word(weights=[1.1, 1])) == ("xy", "qz", "xy")


def test_a_part_of_the_tokenizers_corpus_is_known_as_learned(tmp_path):
    (tmp_path / "data").mkdir()
    files = [write_jsonl(tmp_path / f"data/{seed}.jsonl", prose(1500, seed, words=8)) for seed in range(3)]
    tokenizer = bese.train(tmp_path / "data", 270)
    tokenizer.provenance = replace(
        tokenizer.provenance, smallest_hashes=tokenizer.provenance.smallest_hashes[:24]
    )
    for file in files[1:]:
        with pytest.raises(bese.InputError, match="tokenizer learned from"):
            bese.export(file, tokenizer, tmp_path / "out")


@pytest.mark.parametrize(("learned", "exported"), [("paragraph", "file"), ("file", "line")])
def test_learned_text_is_known_however_it_was_cut(tmp_path, learned, exported):
    (text := tmp_path / "a.txt").write_text("\n\n".join(prose(200)))
    tokenizer = bese.train(text, 270, val_docs=0, read=bese.ReadOptions(txt_documents=learned))
    with pytest.raises(bese.InputError, match="tokenizer learned from"):
        bese.export(text, tokenizer, tmp_path / "out", read=bese.ReadOptions(txt_documents=exported))


@pytest.mark.parametrize("is_named", [False, True])
def test_a_leak_costs_a_large_text_file_only_a_section(tokenizer, tmp_path, is_named):
    held_out, paragraphs = "\n\n".join(prose(6, seed=2)), prose(1000, seed=3)
    train, val = tmp_path / "train.txt", tmp_path / "valid.txt"
    train.write_text("\n\n".join([*paragraphs[:510], held_out, *paragraphs[510:]]))
    val.write_text(held_out)
    corpus, options = ([train, val], {}) if is_named else (train, {"val_corpus": val})
    manifest = bese.export(corpus, tokenizer, tmp_path / "out", **options)
    assert (splits_of(tmp_path / "out")[0], manifest["dropped"]["leaks"]) == ([held_out], 1)
    assert manifest["splits"]["train"]["source_bytes"] > 0.9 * train.stat().st_size
    assert bese.verify(tmp_path / "out", corpus, strict=True, **options).ok
    if is_named:
        with pytest.raises(bese.InputError, match="named for it"):
            bese.verify(tmp_path / "out", train)


def test_a_copy_that_straddles_two_sections_is_dropped_from_both(tokenizer, tmp_path):
    paragraphs = prose(2000)
    (tmp_path / "a.txt").write_text("\n\n".join(paragraphs[:1010] + paragraphs[:100] + paragraphs[1010:]))
    bese.export(tmp_path / "a.txt", tokenizer, tmp_path / "out")
    training = "".join(splits_of(tmp_path / "out")[1])
    assert sum(len(text) for text in paragraphs[:100] if text in training) < selection.PIECE_BYTES


def test_two_names_among_many_articles_are_no_splits(tokenizer, tmp_path):
    write_files(
        tmp_path / "data", ["Test.jsonl", "Train.jsonl", *(f"{number}.jsonl" for number in range(25))]
    )
    assert bese.export(tmp_path / "data", tokenizer, tmp_path / "out")["selection"]["validation"] == "share"


def test_an_export_is_not_replaced_for_a_source_with_no_text(tokenizer, tmp_path):
    corpus = [write_jsonl(tmp_path / "a.jsonl", prose(30)), write_jsonl(tmp_path / "b.jsonl", [])]
    bese.export(corpus[0], tokenizer, tmp_path / "out")
    with pytest.raises(bese.InputError, match="fill its share"):
        bese.export(corpus, tokenizer, tmp_path / "out", weights=[1, 1], overwrite=True)
    assert bese.verify(tmp_path / "out", corpus[0]).ok
