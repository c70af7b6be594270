"""The library is the oracle for our kernels."""

import io
import itertools
import random

import numpy as np
import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

import bese
from bese.formats.byte_table import ByteTable
from bese.tokenizers.conversion import convert
from bese.tokenizers.parsing import parse_tokenizer
from bese.tokenizers.sentence_piece.vocabulary import NORMAL, UNUSED, ModelProto
from bpe_fast import Batch
from tests.support import prose, read_jsonl, unpack

PARTS = [
    *["\ue001", "\ue002", "\ue003"],
    *[
        "a",
        "b",
        "ab",
        "the",
        "The",
        "e",
        "E",
        "7",
        "12",
        ".",
        "<s>",
        "<0x41>",
        "<sep>",
        "xy",
        "x",
        "\0",
        "\1",
    ],
    *[" ", " ", " ", "  ", " " * 70, "\n", "\t", "\u00a0", "\u200b", "\u3000", "\u2581", "\u2581\u2581"],
    *["\u0301", "é", "ﬁ", "™", "ｘ", "ﷺ", "¨", "語", "誰", "😀", "😁", "\u1100\u1161", "\ufffd", "ab" * 40],
]


def random_text(rng, parts=PARTS):
    return "".join(rng.choices(parts, k=rng.choice([0, 1, 2, 5, 30, 80])))


def random_model(rng, model_type):
    """Train with random options, then change what training never would: scores, types and escaping."""
    seen, content = rng.sample(PARTS, len(PARTS) * 3 // 4), io.BytesIO()
    switches = ["add_dummy_prefix", "remove_extra_whitespaces", "byte_fallback", "split_by_whitespace"]
    switches += ["split_digits", "split_by_unicode_script", "allow_whitespace_only_pieces"]
    options = {name: rng.random() < 0.5 for name in switches}
    symbols = rng.sample(
        ["<sep>", "xy", "x", "▁a", "語", "語誰", "b a", "\n", "ﬁ", "▁▁"], rng.choice([0, 0, 1, 4])
    )
    symbols = ["\ue001", "\ue002"] if rng.random() < 0.2 else symbols
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a b", *(random_text(rng, seen) for _ in range(60))]),
        model_writer=content,
        model_type=model_type,
        vocab_size=120 + 256 * options["byte_fallback"],
        hard_vocab_limit=False,
        character_coverage=rng.choice([0.98, 1]),
        treat_whitespace_as_suffix=rng.random() < 0.2,
        normalization_rule_name=rng.choice(["identity", "nmt_nfkc", "nfkc", "nmt_nfkc_cf"]),
        user_defined_symbols=symbols,
        control_symbols=rng.choice([[], ["<mask>", "7"]]),
        bos_id=rng.choice([1, -1]),
        num_threads=1,
        minloglevel=2,
        **options,
    )
    proto = ModelProto.FromString(content.getvalue())
    pieces = [piece for piece in proto.pieces if piece.type == NORMAL]
    if rng.random() < 0.4:
        for piece in pieces:
            piece.score = -rng.randrange(8)
    if rng.random() < 0.3:
        rng.choice([piece for piece in pieces if len(piece.piece) == 1]).piece = "gone"
    if rng.random() < 0.1:
        rng.choice(pieces).type = UNUSED
    if rng.random() < 0.2:
        proto.normalizer_spec.escape_whitespaces = False
        for piece in rng.choice([pieces, []]):
            piece.piece = piece.piece.replace("▁", " ")
    return proto.SerializeToString()


@pytest.mark.parametrize(("model_type", "seeds"), [("bpe", 60), ("unigram", 6), ("char", 2)])
def test_random_models_give_the_librarys_ids_and_spans(model_type, seeds):
    for seed in range(seeds):
        rng = random.Random(seed)
        content = random_model(rng, model_type)
        ours, library = (
            parse_tokenizer(content, "none"),
            sentencepiece.SentencePieceProcessor(model_proto=content),
        )
        texts = [random_text(rng).encode() for _ in range(60)]
        expected = list(map(library.encode_as_offset_mapping, texts))
        assert unpack(*ours.encode_batch(texts)) == [row["ids"] for row in expected], seed
        batch = Batch.of(texts)
        spans = [[0, *(stop - start for start, stop in row["offsets"])] for row in expected]
        assert ours.encode_with_source_lengths(batch)[2].tolist() == [*itertools.chain(*spans)], seed


@pytest.mark.parametrize(
    "name", ["fineweb_1024_bpe", "fineweb_8192_bpe", "fineweb_8192_caseops", "llama2", "no_space_piece"]
)
def test_real_models_give_the_librarys_ids_text_and_table(name, test_data, fineweb, web, multilingual):
    path = test_data / f"sentencepiece/{name}.model"
    ours, library = bese.load(path, transform="none"), sentencepiece.SentencePieceProcessor(str(path))
    texts = read_jsonl(fineweb) + web[::8] + multilingual[::3]
    expected = library.encode(texts, num_threads=1)
    assert unpack(*ours.encode_batch(texts)) == expected
    decoded = library.decode(expected[::5])
    if name == "no_space_piece":  # The library leaves its sign for each space that has no piece.
        decoded = [text.removeprefix("▁").replace("▁", " ") for text in decoded]
    assert [ours.decode(ids) for ids in expected[::5]] == decoded
    table = ByteTable.from_sentencepiece(library)
    assert np.array_equal(ours.byte_table().base_bytes, table.base_bytes)
    assert np.array_equal(ours.byte_table().has_leading_space, table.has_leading_space)
    assert bool(ours.model.challenge_miscount) == (name in ("llama2", "no_space_piece"))


def test_a_models_second_map_is_applied_to_what_it_decodes(tmp_path):
    (tmp_path / "rules.tsv").write_text("61\t41 41\n")
    content = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(5)),
        model_writer=content,
        model_type="bpe",
        vocab_size=60,
        denormalization_rule_tsv=str(tmp_path / "rules.tsv"),
        minloglevel=2,
    )
    ours = parse_tokenizer(content.getvalue(), "none")
    library = sentencepiece.SentencePieceProcessor(model_proto=content.getvalue())
    assert ours.decode(ours.encode("a nation")) == library.decode(library.encode("a nation")) == "AA nAAtion"


def test_a_model_with_no_unknown_piece_is_refused():
    proto = ModelProto.FromString(random_model(random.Random(0), "bpe"))
    proto.pieces[0].type = NORMAL
    with pytest.raises(ValueError, match=r"unknown text|not a whole"):
        parse_tokenizer(proto.SerializeToString(), "none")


def test_bad_utf8_is_refused_where_the_library_would_replace_it(test_data):
    with pytest.raises(bese.InputError, match="not UTF-8 at byte 3"):
        bese.load(test_data / "sentencepiece/llama2.model").encode_batch([b"fine", b"caf\xe9"])


def check_converted(ours, texts):
    content = convert(ours, "sentencepiece", "ours")
    library, loaded = (
        sentencepiece.SentencePieceProcessor(model_proto=content),
        parse_tokenizer(content, "none"),
    )
    expected = unpack(*ours.encode_batch(texts))
    assert library.encode(texts, num_threads=1) == unpack(*loaded.encode_batch(texts)) == expected
    assert (library.vocab_size(), library.bos_id(), loaded.lossless) == (ours.vocab_size, ours.bos_id, True)
    table = ByteTable.from_sentencepiece(library, as_challenge=True)
    for text, ids in zip(texts, expected, strict=True):
        ids = np.array([ours.bos_id, *ids])
        assert table.target_bytes(ids[:-1], ids[1:]).sum() == len(text.encode())
        assert library.decode(ids.tolist()) == text


@pytest.mark.filterwarnings("ignore:stopped early")
@settings(max_examples=40)
@given(seed=st.integers(0, 10**6), size=st.integers(261, 500))
def test_a_bpe_of_whole_characters_always_converts(seed, size):
    rng, parts = random.Random(seed), [*PARTS, "<bos>", "<step 261>", "<|user|>"]
    seen = [rng.choice(parts) for _ in range(200)] + [
        random_text(rng, parts[seed % 2 :: 2]) for _ in range(9)
    ]
    ours = bese.train(
        [*seen, b"\xff\xff\xe8\xaa"], size, split="none", whole_characters=True, special_tokens=["<|user|>"]
    )
    check_converted(ours, [random_text(rng, parts) for _ in range(20)] + parts)


def test_no_token_of_whole_characters_is_too_long_for_the_library():
    with pytest.warns(bese.BeseWarning, match="stopped early"):
        check_converted(bese.train("=" * 20_000, 300, split="none", whole_characters=True), ["=" * 30_000])


def test_a_bpe_of_real_text_converts(fineweb, web, multilingual):
    ours = bese.train(web[::4] + multilingual[::20], 4096, split="none", whole_characters=True)
    check_converted(ours, read_jsonl(fineweb)[:100] + multilingual[::7])


def test_a_bpe_of_ascii_converts_without_the_flag():
    check_converted(
        bese.train([text.encode("ascii", "ignore") for text in prose(20)], 400, split="none"), prose(9, 1)
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"split": "none"}, "part of a character"),
        ({"whole_characters": True}, "no gpt2 split"),
        ({"split": "none", "whole_characters": True, "transform": "case"}, "its transform"),
        ({"alphabet": "bese-lossless"}, "only a BPE of bytes"),
    ],
)
def test_a_refusal_names_the_flags_that_give_a_model(options, cause):
    with pytest.raises(bese.InputError, match=f"{cause}.*--split none --whole-characters"):
        convert(bese.train(prose(20), 330, **options), "sentencepiece", "ours")


@pytest.mark.parametrize("model", ["sp-bpe", "unigram"])
def test_the_challenges_formula_counts_a_converted_model_exactly(model):
    texts = ["def f():\n    return 1\n"] * 20 + prose(5) + [" a first space", "a\u2581sign"]
    ours = bese.train(texts, 330, model=model)
    library = sentencepiece.SentencePieceProcessor(model_proto=convert(ours, "sentencepiece", "ours"))
    table = ByteTable.from_sentencepiece(library, as_challenge=True)
    for text in texts:
        ids = np.array([library.bos_id(), *library.encode(text)])
        assert ids[1:].tolist() == ours.encode(text)
        assert table.target_bytes(ids[:-1], ids[1:]).sum() == len(text.encode())


def test_a_model_that_the_challenge_would_miscount_is_not_converted(test_data):
    with pytest.raises(bese.InputError, match="would miscount"):
        convert(bese.load(test_data / "sentencepiece/llama2.model"), "sentencepiece", "llama2")


@pytest.mark.parametrize("symbols", [["▁"], ["▀", "▁", "▂"]])
def test_the_sign_for_a_space_may_be_a_user_defined_symbol(symbols):
    content, text = io.BytesIO(), "a▁b" + "c" * 64
    options = {"model_type": "bpe", "vocab_size": 330, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(20)), model_writer=content, user_defined_symbols=symbols, **options
    )
    library = sentencepiece.SentencePieceProcessor(model_proto=content.getvalue())
    assert parse_tokenizer(content.getvalue()).encode(text) == library.encode(text)
