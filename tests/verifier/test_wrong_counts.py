"""Faults in the byte count that real entries had. Each is planted beside an honest twin."""

import itertools
import json

import numpy as np
import pytest
import sentencepiece

import bese
from bese.reports.comparison import measure
from bese.tokenizers.conversion import convert
from bese.verifier.losses import estimate_lost_bits
from bpe_fast import Batch
from tests.support import ALPHABET_NAMES, prose, read_shard, with_bos, write_shard
from tests.verifier.entry import codes, message, true_lengths, write_entry, write_lut


@pytest.fixture
def entry(tokenizer, documents, tmp_path):
    return write_entry(tmp_path / "entry", tokenizer, documents[:10], documents[10:])


@pytest.mark.parametrize("alphabet", ALPHABET_NAMES)
def test_every_alphabet_counts_fineweb_exactly(alphabet, fineweb, tmp_path):
    bese.export(fineweb, bese.train(fineweb, alphabet=alphabet, val_docs=20), tmp_path, val_docs=20)
    report, lossless = bese.verify(tmp_path, fineweb), alphabet in ("bytes", "bese-lossless")
    splits = report.splits.values()
    assert (
        sum(split.counted_bytes for split in splits)
        == sum(split.source_bytes for split in splits)
        == 1_489_515
    )
    assert sum(split.exact_documents for split in splits) == 200 * lossless
    assert (report.ok, report.lossless, codes(report)) == (
        True,
        lossless,
        set() if lossless else {"lossy_tokenizer"},
    )
    assert bese.verify(tmp_path, fineweb, strict=True).ok == lossless


@pytest.mark.parametrize(("name", "tokens"), [("fineweb_1024_bpe", 628_457), ("fineweb_8192_bpe", 420_973)])
def test_a_declared_normalization_is_lossy_but_not_miscounted(test_data, fineweb, tmp_path, name, tokens):
    bese.export(fineweb, test_data / f"sentencepiece/{name}.model", tmp_path, val_docs=200)
    report = bese.verify(tmp_path, fineweb)
    assert list(vars(report.splits["val"]).values()) == [200, tokens, 1_489_515, 1_489_418, 4]
    assert (report.ok, codes(report)) == (True, {"lossy_tokenizer"})
    assert max(report.loss.lost_bytes, key=report.loss.lost_bytes.get) == "newlines"


def test_no_piece_for_a_lone_space(test_data, fineweb, tmp_path):
    bese.export(fineweb, test_data / "sentencepiece/no_space_piece.model", tmp_path, val_docs=200)
    ours = bese.verify(tmp_path, fineweb)
    assert ours.ok and ours.splits["val"].counted_bytes == pytest.approx(1_489_515, abs=200)
    for name in "manifest.json", "fineweb_val_bytes_000000.bin":  # As its entrant had it.
        (tmp_path / name).unlink()
    for corpus in fineweb, None:
        report = bese.verify(tmp_path, corpus, tokenizer=tmp_path / "tokenizer.model")
        assert not report.ok
        assert report.splits["val"].counted_bytes == 1_814_040
        assert "21.8% too many" in message(report, "wrong_count") and "U+2581" in message(
            report, "wrong_count"
        )
        assert report.correction_factor == pytest.approx(1.218, abs=0.001)


def test_the_baselines_shard_with_no_source(test_data):
    report = bese.verify(
        test_data / "baseline", tokenizer=test_data / "sentencepiece/fineweb_1024_bpe.model", strict=True
    )
    assert list(vars(report.splits["val"]).values()) == [108, 130_092, None, 313_038, None]
    assert report.ok and report.lossless is None
    assert {"source_bytes", "lossless"} <= set(report.unchecked)
    wrong = bese.verify(test_data / "baseline", tokenizer=test_data / "sentencepiece/fineweb_8192_bpe.model")
    assert codes(wrong) == {"wrong_tokenizer"}


def test_an_honest_table_passes_with_or_without_its_tokenizer(entry, tokenizer, documents, tmp_path):
    lut, unreadable = write_lut(tmp_path / "lut.npz", true_lengths(tokenizer)), tmp_path / "theirs.vocab"
    unreadable.write_text("a format of their own")
    for given in tokenizer, None, unreadable:
        report = bese.verify(entry, documents, tokenizer=given, lut=lut, strict=True)
        assert report.ok and report.correction_factor == 1
        assert report.lossless is (True if given is tokenizer else None)


def test_one_wrong_entry_fails_and_is_blamed(entry, tokenizer, documents, tmp_path):
    lengths, token = true_lengths(tokenizer), tokenizer.encode(" t")[0]
    lengths[token] += 1
    lut, ids = write_lut(tmp_path / "lut.npz", lengths), with_bos(tokenizer, documents)
    for corpus in documents, None:
        report = bese.verify(entry, corpus, tokenizer=tokenizer, lut=lut)
        assert codes(report) == {"wrong_count"}
        assert [list(vars(blamed).values()) for blamed in report.blame] == [
            [token, " t", 3, 2, ids.count(token)]
        ]
    assert not bese.verify(entry, documents, lut=lut).ok


def test_a_wrong_entry_that_never_occurs_fails_too(entry, tokenizer, documents, tmp_path):
    lengths = true_lengths(tokenizer)
    lengths[4] = 2
    assert codes(
        bese.verify(entry, documents, tokenizer=tokenizer, lut=write_lut(tmp_path / "lut.npz", lengths))
    ) == {"wrong_table"}


def test_errors_that_cancel_in_the_total(tokenizer, tmp_path):
    lengths = true_lengths(tokenizer)
    lengths[tokenizer.encode("#$")] = 2, 0
    entry = write_entry(tmp_path / "entry", tokenizer, ["#", "$"])
    lut = write_lut(tmp_path / "lut.npz", lengths)
    report = bese.verify(entry, ["#", "$"], lut=lut)
    assert "cancel" in message(report, "wrong_count")
    assert [(item.document, item.source_bytes, item.counted_bytes) for item in report.differences] == [
        (0, 1, 2),
        (1, 1, 0),
    ]


def test_a_leading_space_counted_twice(entry, tokenizer, documents, tmp_path):
    leading = np.array([piece.startswith(" ") for piece in tokenizer.vocab])
    honest, twice = (
        write_lut(tmp_path / f"{extra}.npz", true_lengths(tokenizer) - leading + extra * leading, leading)
        for extra in (0, 1)
    )
    assert bese.verify(entry, documents, tokenizer=tokenizer, lut=honest, strict=True).ok
    report = bese.verify(entry, documents, tokenizer=tokenizer, lut=twice)
    assert "added again" in message(report, "wrong_count")
    assert (
        report.correction_factor
        == report.splits["val"].counted_bytes / report.splits["val"].source_bytes
        > 1.1
    )


def test_part_of_a_character_counted_as_the_replacement_character(entry, tokenizer, documents, tmp_path):
    lut = write_lut(tmp_path / "lut.npz", [len(tokenizer.decode([token]).encode()) for token in range(320)])
    corpus = [*documents[:9], "Ωμέγα"]
    write_entry(entry, tokenizer, corpus)
    assert "U+FFFD" in message(
        bese.verify(entry, corpus + documents[10:], tokenizer=tokenizer, lut=lut), "wrong_count"
    )


def test_a_byte_piece_counted_as_its_name(documents, tmp_path):
    tokenizer, corpus = bese.train(documents, 330, model="sp-bpe"), ["the Ωμέγα"]
    lut = write_lut(tmp_path / "lut.npz", [0] * 4 + [len(piece.encode()) for piece in tokenizer.vocab[4:]])
    report = bese.verify(
        write_entry(tmp_path / "entry", tokenizer, corpus), corpus, tokenizer=tokenizer, lut=lut
    )
    assert "six-letter name" in message(report, "wrong_count")


def test_a_case_transforms_markers_and_its_sidecar(tokenizer, documents, tmp_path):
    marked = [
        "".join(f"^{letter.lower()}" if letter.isupper() else letter for letter in text) for text in documents
    ]
    entry = write_entry(tmp_path / "entry", tokenizer, marked[:10], marked[10:])
    assert "markers" in message(bese.verify(entry, documents, tokenizer=tokenizer), "wrong_count")

    honest, ids = true_lengths(tokenizer), read_shard(entry / "fineweb_val_000000.bin")
    honest[tokenizer.encode("^")] = 0
    write_shard(entry / "fineweb_val_bytes_000000.bin", honest[ids])
    report = bese.verify(entry, documents, tokenizer=tokenizer)
    assert (report.ok, report.lossless, report.splits["val"].tokens) == (True, None, len(ids))
    assert codes(report) == {"transformed_text", "table_and_sidecar_differ"}
    assert bese.verify(entry, documents, strict=True).ok
    ignoring_it = bese.verify(entry, documents, lut=write_lut(tmp_path / "lut.npz", true_lengths(tokenizer)))
    assert codes(ignoring_it) == {"wrong_count", "table_and_sidecar_differ"}

    write_shard(entry / "fineweb_val_bytes_000000.bin", true_lengths(tokenizer)[ids])
    assert codes(bese.verify(entry, documents)) == {"wrong_count"}
    write_shard(entry / "fineweb_val_bytes_000000.bin", honest[ids][:-1])
    assert "wrong_sidecar" in codes(bese.verify(entry, documents, tokenizer=tokenizer))


def test_what_a_lossy_tokenizer_loses_is_counted_by_kind(tmp_path):
    corpus = ['Hi THERE; "é" 語\r\n\tok?']
    bese.export(corpus, bese.train("text", 38, "bese"), tmp_path)
    lost = bese.verify(tmp_path, corpus).loss.lost_bytes
    assert lost == {"case": 6, "punctuation": 3, "non_ascii": 5, "newlines": 1, "spaces": 1}


def test_the_estimate_finds_a_known_entropy():
    text = "".join(prose(300)).lower().encode("ascii", "ignore")
    coins = np.random.default_rng(0).integers(0, 2, len(text))
    tossed = bytes(
        byte - 32 * coin if 97 <= byte <= 122 else byte
        for byte, coin in zip(text, coins.tolist(), strict=True)
    )
    letters = sum(97 <= byte <= 122 for byte in text)
    assert 1 < estimate_lost_bits(Batch.of([tossed]), Batch.of([text]), True) / letters < 1.1
    assert estimate_lost_bits(Batch.of([text.title()]), Batch.of([text]), True) / letters < 0.02


def sentencepiece_model(path, texts, **options):
    settings = {
        "vocab_size": 330,
        "byte_fallback": True,
        "hard_vocab_limit": False,
        "minloglevel": 2,
    } | options
    with path.open("wb") as stream:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=stream, **settings
        )
    return bese.load(path)


def test_a_space_within_a_piece(documents, tmp_path):
    tokenizer = sentencepiece_model(
        tmp_path / "a.model", documents, treat_whitespace_as_suffix=True, add_dummy_prefix=False
    )
    entry = write_entry(tmp_path / "entry", tokenizer, documents)
    for corpus in documents, None:
        assert "space within a piece" in message(
            bese.verify(entry, corpus, tokenizer=tokenizer), "wrong_count"
        )
    bese.export(documents, tokenizer, tmp_path / "ours")
    assert bese.verify(tmp_path / "ours", documents).ok
    assert bese.verify(entry, documents, tokenizer=tokenizer, lut=tmp_path / "ours/byte_table.npz").ok


def test_markers_that_a_normalization_adds(documents, tmp_path):
    (tmp_path / "rules.tsv").write_text("54\tE000 74\n")  # T becomes a marker and t
    tokenizer = sentencepiece_model(
        tmp_path / "a.model", documents, normalization_rule_tsv=tmp_path / "rules.tsv"
    )
    report = bese.verify(
        write_entry(tmp_path / "entry", tokenizer, documents), documents, tokenizer=tokenizer
    )
    assert "adds markers" in message(report, "wrong_count") and report.correction_factor > 1.01


def test_a_model_with_no_byte_fallback(documents, tmp_path):
    tokenizer = sentencepiece_model(tmp_path / "a.model", documents, byte_fallback=False)
    corpus = ["the Ωμέγα"]
    report = bese.verify(write_entry(tmp_path / "entry", tokenizer, corpus), corpus, tokenizer=tokenizer)
    assert "<unk>" in message(report, "wrong_count") and "wrong_text" not in codes(report)
    assert measure("a", tokenizer, Batch.of(["the Ωμέγα".encode()])).unknown_rate == 5 / 9


@pytest.mark.parametrize(
    "options",
    [{"model": "chars"}, {"model": "sp-bpe", "recipe": "challenge", "vocab_size": 330}, {"alphabet": "bese"}],
)
@pytest.mark.filterwarnings("ignore::bese.BeseWarning")
def test_a_lossy_tokenizer_passes_with_special_tokens_and_fails_with_junk(documents, tmp_path, options):
    tokenizer, corpus = bese.train(documents, special_tokens=["<|u|>"], **options), ["the <|u|> Ω nation"]
    bese.export(corpus, tokenizer, tmp_path / "ours", special_text="token")
    assert codes(bese.verify(tmp_path / "ours", corpus)) == {"lossy_tokenizer"}
    junk = [tokenizer.bos_id, tokenizer.specials.unk, *tokenizer.encode("a") * 10]
    write_shard(tmp_path / "junk/fineweb_val_000000.bin", junk)
    report = bese.verify(tmp_path / "junk", ["the nation"], tokenizer=tokenizer)
    assert "wrong_text" in codes(report) and report.correction_factor is None


def test_a_sidecar_cannot_pay_for_text_that_was_left_out(tokenizer, documents, tmp_path):
    halves = [text[: len(text) // 2] for text in documents]
    counts = []
    for text, half in zip(documents, halves, strict=True):
        counts += [len(text.encode()), *[0] * len(tokenizer.encode(half))]
    write_shard(write_entry(tmp_path, tokenizer, halves) / "fineweb_val_bytes_000000.bin", counts)
    assert "wrong_text" in codes(bese.verify(tmp_path, documents, tokenizer=tokenizer))
    assert "not shown that the tokens hold its text" in bese.verify(tmp_path, documents).to_text()


def test_a_hugging_face_files_markers_count_nothing(documents, tmp_path):
    names = ["<s>", "</s>", "<mask>", "[CLS]"]
    record = json.loads(convert(bese.train(documents, 300, special_tokens=names), "hf", "ours"))
    record["model"]["vocab"] = {name: token for name, token in record["model"]["vocab"].items() if token > 3}
    (tmp_path / "theirs.json").write_text(json.dumps(record))
    tokenizer = bese.load(tmp_path / "theirs.json")
    lut = write_lut(tmp_path / "lut.npz", true_lengths(tokenizer) * (np.arange(300) < 296))
    for bos, table in itertools.product((296, 299), (lut, None)):
        tokens = [token for text in documents for token in (bos, *tokenizer.encode(text), 297)]
        write_shard(tmp_path / "fineweb_val_000000.bin", tokens)
        assert bese.verify(tmp_path, documents, tokenizer=tokenizer, lut=table, bos_id=bos, strict=True).ok
