"""Leaks, duplicates, weights and shuffling, against a plain loop over the documents."""

import itertools
import json
import random
import shutil
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import bese
from bese.exporter import appending, mixing, shuffling
from tests.exporter.test_resume import failing, small_chunks
from tests.exporter.test_selection import splits_of
from tests.exporter.trainers import cut_into, read_tokens, tree
from tests.support import prose, write_jsonl

HELD_OUT = prose(4, seed=9)


def make_sources(seed, sizes):
    """Some documents recur, within a source and across them, and some are validation."""
    rng, common = random.Random(seed), [*prose(8, seed, words=6), "", *HELD_OUT[:2]]
    return [
        [
            rng.choice(common) if rng.random() < 0.2 else text
            for text in prose(size, 10 * seed + at + 10, words=12)
        ]
        for at, size in enumerate(sizes)
    ]


def write_sources(folder, sources):
    return [write_jsonl(folder / f"{number}.jsonl", texts) for number, texts in enumerate(sources)]


def plain_mix(tokenizer, sources, weights, dedup, max_tokens):
    """Return the documents, and how many leaks and duplicates were dropped."""
    kept, seen, dropped = [], set(), Counter(leaks=0, duplicates=0)
    tokens, places, own = [0] * len(sources), [0] * len(sources), [set() for _ in sources]

    def upcoming(source):
        if places[source] == len(sources[source]) and not max_tokens:
            return None, 0
        text = sources[source][places[source] % len(sources[source])]
        return text, len(tokenizer.encode(text)) + 1

    while True:
        source = min(range(len(sources)), key=lambda at: (tokens[at] + upcoming(at)[1] / 2) / weights[at])
        (text, length), (epoch, place) = upcoming(source), divmod(places[source], len(sources[source]))
        if text is None:
            return kept, dropped
        if not epoch and text in HELD_OUT:
            dropped["leaks"] += 1
        elif not epoch and dedup and text in seen:
            dropped["duplicates"] += 1
        elif not epoch or place in own[source]:
            if max_tokens and sum(tokens) + length > max_tokens:
                return kept, dropped
            kept.append(text)
            seen.add(text)
            own[source].add(place)
            tokens[source] += length
        places[source] += 1


@pytest.mark.parametrize("seed", range(8))
def test_mixing_follows_a_plain_loop_whatever_the_chunks(tokenizer, tmp_path, seed):
    sources, weights = make_sources(seed, [150, 12, 60]), [0.5, 0.125, 0.375]
    dedup, max_tokens = bool(seed & 1), 20_000 if seed & 2 else None
    expected, dropped = plain_mix(tokenizer, sources, weights, dedup, max_tokens)
    corpus = write_sources(tmp_path, sources)
    with small_chunks(500 if seed & 4 else 1 << 20):
        manifest = bese.export(
            corpus,
            tokenizer,
            tmp_path / "out",
            val_corpus=HELD_OUT,
            weights=[4, 1, 3],
            dedup=dedup,
            max_tokens=max_tokens,
        )
    assert splits_of(tmp_path / "out") == (HELD_OUT, expected) and manifest["dropped"] == dropped
    origins = np.load(tmp_path / "out/origins.npy").tolist()
    assert [sources[origin >> 40][origin % 2**40] for origin in origins] == expected
    report = bese.verify(tmp_path / "out", corpus, val_corpus=HELD_OUT, strict=True)
    assert (report.ok, report.splits["train"].exact_documents) == (True, len(expected))


def test_every_stretch_has_the_mixture_and_a_short_source_repeats(tokenizer, tmp_path, command):
    corpus = write_sources(tmp_path, [prose(900, seed=1, words=20), prose(50, seed=2, words=20)])
    tokenizer.save(tmp_path / "t.json")
    flags = "--weights", "70,30", "--max-tokens", "40k", "--val-docs", 0, "--tokenizer", tmp_path / "t.json"
    status, out, _ = command("export", *corpus, *flags, "-o", tmp_path / "out")
    sources = json.loads((tmp_path / "out/manifest.json").read_text())["sources"]
    assert (
        status == 0 and sources[1]["epochs"] > 2 and f"{sources[1]['epochs']:.2f}" in out and "1.jsonl" in out
    )
    lengths = np.array([len(tokenizer.encode(text)) + 1 for text in splits_of(tmp_path / "out")[1]])
    is_first = np.load(tmp_path / "out/origins.npy") >> 40 == 0
    assert np.abs(np.cumsum(lengths * is_first) - 0.7 * np.cumsum(lengths)).max() < lengths.max()
    assert sources[0]["tokens"] == lengths[is_first].sum()


def test_a_budget_takes_from_every_source_by_its_size(tokenizer, tmp_path):
    texts = [prose(size, seed=size, words=10) for size in (200, 600, 200 + 1)]
    corpus = write_sources(tmp_path, texts)
    sources = bese.export(corpus, tokenizer, tmp_path / "part", 0, max_tokens=10_000)["sources"]
    assert [source["tokens"] for source in sources] == pytest.approx([2000, 6000, 2000], rel=0.1)
    bese.export(corpus, tokenizer, tmp_path / "all", 0, max_tokens=10**9)
    assert sorted(splits_of(tmp_path / "all")[1]) == sorted(itertools.chain(*texts))


def test_sources_in_a_row_lose_only_leaks_and_duplicates(tokenizer, tmp_path):
    sources = [prose(30, seed=1), *make_sources(0, [40, 40])]
    corpus = write_sources(tmp_path, sources)
    clean = [text for text in itertools.chain(*sources) if text not in HELD_OUT]
    for dedup, expected in (False, clean), (True, list(dict.fromkeys(clean))):
        bese.export(corpus, tokenizer, tmp_path / "out", val_corpus=HELD_OUT, dedup=dedup, overwrite=True)
        assert splits_of(tmp_path / "out")[1] == expected
        assert bese.verify(tmp_path / "out", corpus, val_corpus=HELD_OUT, strict=True).ok
    bese.export(corpus[0], tokenizer, tmp_path / "out", val_corpus=HELD_OUT, overwrite=True)
    assert not (tmp_path / "out/origins.npy").exists()


def test_the_table_of_hashes_keeps_them_as_it_grows():
    hashes, seen = np.random.default_rng(0).integers(0, 2**64, 1_500_000, np.uint64), mixing.HashSet()
    for part in *np.split(hashes, 15), hashes[::700].copy():
        seen.add(part)
    assert seen.count == len(hashes) and seen.reserve(0).nbytes <= 15 * len(hashes)


def test_a_shuffle_is_uniform():
    places = np.array([np.argsort(shuffling.shuffle_keys(seed, 0, 4)) for seed in range(4800)])
    counts = np.array(list(Counter(map(tuple, places)).values()))
    assert len(counts) == 24 and ((counts - 200) ** 2 / 200).sum() < 49.7  # chi-squared at p = 0.001
    order = np.argsort(shuffling.shuffle_keys(1, 0, 100_000))
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.01


@pytest.mark.parametrize("shard_format", ["golf", "llmc", "nanogpt", "megatron", "datatrove"])
def test_a_shuffle_depends_on_the_seed_alone(tokenizer, tmp_path, shard_format):
    corpus = write_sources(tmp_path, make_sources(1, [100, 80]))
    options = {"val_corpus": HELD_OUT, "weights": [1, 1], "dedup": True, **cut_into(1500, shard_format)}
    for name, seed in ("plain", None), ("one", 1), ("two", 2):
        bese.export(corpus, tokenizer, tmp_path / name, shuffle=seed, threads=3, **options)
    with small_chunks(400), mock.patch.object(shuffling, "RUN_BYTES", 700):
        bese.export(corpus, tokenizer, tmp_path / "again", shuffle=1, threads=1, **options)
    assert tree(tmp_path / "again") == tree(tmp_path / "one")
    plain, one, two = (splits_of(tmp_path / name)[1] for name in ("plain", "one", "two"))
    assert plain != one != two and sorted(plain) == sorted(one) == sorted(two)
    assert len(read_tokens(shard_format, tmp_path / "one", "train")) == sum(
        len(tokenizer.encode(t)) + 1 for t in one
    )
    assert bese.verify(tmp_path / "one", corpus, val_corpus=HELD_OUT, strict=True).ok


@pytest.mark.parametrize(("owner", "name"), [(appending, "write_at"), (Path, "replace")])
@pytest.mark.parametrize(
    "options",
    [{}, {"weights": [1, 1], "max_tokens": 5000}, {"shuffle": 3, "weights": [1, 1], "max_tokens": 5000}],
)
def test_any_number_of_interrupts_gives_the_same_bytes(tokenizer, tmp_path, owner, name, options):
    corpus = write_sources(tmp_path, make_sources(2, [70, 15]))

    def export(folder):
        bese.export(
            corpus, tokenizer, tmp_path / folder, val_corpus=HELD_OUT, dedup=True, threads=1, **options
        )

    export("whole")
    with small_chunks(1200), mock.patch.object(shuffling, "RUN_BYTES", 3000):
        for call in itertools.count():
            with failing(owner, name, call) as failed:
                export(str(call))
            with failing(owner, name, 3):
                export(str(call))
            export(str(call))
            assert tree(tmp_path / str(call)) == tree(tmp_path / "whole")
            if not failed:
                break
    assert call > 5


def test_a_shuffle_that_lacks_space_says_so_and_keeps_its_work(tokenizer, documents, tmp_path):
    bese.export(documents, tokenizer, tmp_path / "whole", shuffle=1)
    little = shutil.disk_usage(tmp_path)._replace(free=100)
    with mock.patch("shutil.disk_usage", return_value=little), pytest.raises(bese.InputError, match="lacks"):
        bese.export(documents, tokenizer, tmp_path / "out", shuffle=1)
    full = mock.patch.object(appending, "write_at", side_effect=OSError(28, "No space left on device"))
    with full, pytest.raises(bese.InputError, match="tokens twice"):
        bese.export(documents, tokenizer, tmp_path / "out", shuffle=1)
    with mock.patch("bese.exporter.encoding.encode_documents", side_effect=AssertionError):
        bese.export(documents, tokenizer, tmp_path / "out", shuffle=1)
    assert tree(tmp_path / "out") == tree(tmp_path / "whole")


@pytest.mark.parametrize(
    "change", [{"shuffle": 2}, {"dedup": True}, {"leaks": "keep"}, {"weights": [1, 2]}, {"val_docs": 2}]
)
def test_another_selection_is_another_export(tokenizer, tmp_path, change):
    corpus, options = (
        write_sources(tmp_path, [prose(30, seed=3), prose(30, seed=4)]),
        {"shuffle": 1, "weights": [1, 1]},
    )
    manifest = bese.export(corpus, tokenizer, tmp_path / "out", **options)
    assert bese.export(corpus, tokenizer, tmp_path / "out", shuffle=1, weights=[0.3, 0.3]) == manifest
    with pytest.raises(
        bese.InputError, match=f"holds another export.*--{next(iter(change)).replace('_', '-')}"
    ):
        bese.export(corpus, tokenizer, tmp_path / "out", **options | change)


def test_verify_proves_a_mixed_export_against_its_sources(tokenizer, tmp_path):
    sources = [prose(30, seed=3), prose(30, seed=4)]
    corpus, out = write_sources(tmp_path, sources), tmp_path / "out"
    manifest = bese.export(corpus, tokenizer, out, 2, shuffle=1)

    def codes():
        return {problem.code for problem in bese.verify(out, corpus).problems}

    assert codes() == set()
    for lie in {"dropped": {"leaks": 1, "duplicates": 0}}, {"sources": manifest["sources"][::-1]}:
        (out / "manifest.json").write_text(json.dumps(manifest | lie))
        assert codes() & {"wrong_manifest", "wrong_corpus"}
    (out / "manifest.json").write_text(json.dumps(manifest))
    write_jsonl(corpus[1], [*sources[1][:7], sources[1][7].replace("e", "a"), *sources[1][8:]])
    assert "wrong_text" in codes()
    place = np.load(out / "origins.npy").tolist().index((1 << 40) + 7)
    assert [difference.document for difference in bese.verify(out, corpus).differences] == [place]
    write_jsonl(corpus[1], sources[1])
    np.save(out / "origins.npy", np.load(out / "origins.npy")[::-1])
    assert {"wrong_checksum", "wrong_text"} <= codes()
