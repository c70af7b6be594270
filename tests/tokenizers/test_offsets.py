"""Version 0.23 of Hugging Face's library is the oracle for its files, and the source text for ours."""

import itertools

import pytest
import sentencepiece
from hypothesis import given, settings

import bese
from tests.support import texts as any_bytes
from tests.tokenizers.peers import run_with_old_library

HARD = [
    "",
    " ",
    "  Two  spaces,\ta tab\r\n\n   and an end.  ",
    "Cafe\u0301 naïve ÉCOLE 語誰 😀😁 a😀b, \u1112\u1161\u11ab ﬁn ™ x\u200by",
    "It's $1,234.50 (or so)... <mask> and</s> [SEP] <|endoftext|>.",
]
OFFSETS = """
library = tokenizers.Tokenizer.from_file(given["file"])
library.encode_special_tokens = given["special_text"] == "text"
rows = [library.encode(text, add_special_tokens=False) for text in given["texts"]]
print(json.dumps([[row.ids, row.offsets] for row in rows]))
"""


@pytest.mark.parametrize("special_text", ["text", "token"])
@pytest.mark.parametrize("name", ["gpt2", "roberta-base", "pythia-70m", "bert-base-uncased", "t5-small"])
def test_spans_are_the_librarys(models, real_texts, name, special_text):
    file, texts = models / name / "tokenizer.json", HARD + [text[:300] for text in real_texts[::2]]
    ours = bese.load(file)
    expected = run_with_old_library(
        OFFSETS, {"file": str(file), "texts": texts, "special_text": special_text}
    )
    for text, (ids, spans) in zip(texts, expected, strict=True):
        assert ours.encode_with_offsets(text, special_text=special_text) == (ids, list(map(tuple, spans)))


@settings(max_examples=40)
@given(any_bytes, any_bytes)
def test_byte_spans_tile_the_source(any_kind, first, second):
    text = first + b"<|user|>" + second
    ids, spans = any_kind.encode_with_offsets(text, special_text="token")
    bounds = [0, *(stop for _, stop in spans)]
    assert spans == list(itertools.pairwise(bounds)) and bounds[-1] == len(text)
    assert spans[ids.index(any_kind.special_tokens["<|user|>"])] == (len(first), len(first) + 8)
    if any_kind.lossless:
        assert ids == any_kind.encode(text, special_text="token")
    if any_kind.lossless and "bese" not in any_kind.description:
        assert [text[start:stop] for start, stop in spans] == [
            any_kind.decode_bytes([token]) for token in ids
        ]


@pytest.mark.parametrize(
    ("options", "spans"),
    [
        ({"vocab_size": 260}, [(0, 1), (1, 2), (1, 2)]),
        ({"vocab_size": 260, "transform": "case"}, [(0, 0), (0, 1), (1, 2), (1, 2)]),
        ({"vocab_size": 260, "transform": "caseops"}, [(0, 0)] * 3 + [(0, 1), (1, 2), (1, 2)]),
        ({"vocab_size": 38, "alphabet": "bese"}, [(0, 1), (0, 1), (1, 2), (1, 2)]),  # Q takes two symbols.
    ],
)
def test_a_marker_spans_nothing_and_part_of_a_character_spans_all_of_it(options, spans):
    assert bese.train("no merges", **options).encode_with_offsets("Qé")[1] == spans


def test_spans_lead_back_through_the_challenges_normalizer(test_data):
    file, text = test_data / "sentencepiece/fineweb_1024_bpe.model", "  The ﬁrst   ｘ-ray of it "
    expected = sentencepiece.SentencePieceProcessor(str(file)).encode_as_offset_mapping(text)
    assert bese.load(file).encode_with_offsets(text) == (expected["ids"], expected["offsets"])
