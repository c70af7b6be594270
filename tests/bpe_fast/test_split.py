import random
import subprocess
import sys

import pytest
import tiktoken
from hypothesis import given, settings

from bpe_fast import Batch, reference
from bpe_fast.batch import Scratch
from bpe_fast.split import SPLITS, split_batch
from tests.support import FRAGMENTS, corpora

NAMES = [name for name in SPLITS if name != "none"]
# A mark, a title-case letter, a modifier letter, and what the rules for slashes and contractions look at.
MORE_FRAGMENTS = [
    "\u0301",
    "\ufe0f",
    "ǅ",
    "ʰ",
    "É",
    "/",
    "\n/",
    "!",
    "'lL",
    "'re",
    "s",
    "\n ",
    "\u3000",
    "\x1c",
]
ALL_FRAGMENTS = [*FRAGMENTS, *(text.encode() for text in MORE_FRAGMENTS)]


def fast_split(texts, name):
    return split_batch(Batch.of(texts), name, Scratch()).to_list()


def reference_split(texts, name):
    return [piece for text in texts for piece in reference.split(text, name)]


def tangled_texts(count, seed=0):
    """Each text draws on a few fragments, so that rare sequences and long runs of them come up."""
    rng = random.Random(seed)
    choices = (rng.sample(ALL_FRAGMENTS, rng.randint(1, 7)) for _ in range(count))
    return [b"".join(rng.choices(few, k=rng.choice([0, 1, 2, 5, 20, 80]))) for few in choices]


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=30)
@given(texts=corpora)
def test_pieces_equal_the_reference(name, texts):
    assert fast_split(texts, name) == reference_split(texts, name)


@pytest.mark.parametrize("name", NAMES)
def test_tangled_pieces_equal_the_reference(name):
    texts = tangled_texts(4000)
    assert fast_split(texts, name) == reference_split(texts, name)


@pytest.mark.parametrize("name", NAMES)
def test_the_bytes_after_the_last_text_change_nothing(name):
    texts = tangled_texts(600, seed=1)
    for text, following in zip(texts[::2], texts[1::2], strict=True):
        text = (b"." * 64 + text)[-random.Random(text).choice([63, 64, 65, 128]) :]
        batch = Batch.of([text, following * 64]).section(0, 1)
        assert split_batch(batch, name, Scratch()).to_list() == reference.split(text, name)


@pytest.mark.parametrize("name", NAMES)
def test_pieces_equal_tiktokens_with_each_way_to_write_the_pattern(name, multilingual):
    # Given a token for each of our pieces, tiktoken returns just those tokens if it cuts where we do.
    texts = [*multilingual[::12], *(text.decode(errors="replace") for text in tangled_texts(1000))]
    pieces = fast_split([text.encode() for text in texts], name)
    tokens = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *pieces])
    ranks = {token: rank for rank, token in enumerate(tokens)}
    for pattern in SPLITS[name].pattern, *SPLITS[name].other_patterns:
        peer = tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        assert [token for text in texts for token in peer.encode_ordinary(text)] == [*map(ranks.get, pieces)]


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("cl100k", ["e", "\u0301", " ", "123", "4", " don", "'t", "\n  "]),
        ("llama3", ["e", "\u0301", " ", "123", "4", " don", "'t", "\n", "  "]),
        ("o200k", ["e\u0301", " ", "123", "4", " don't", " camel", "Case", ".\n/", "a"]),
        ("tekken", ["e\u0301", " ", "1", "2", " don", "'t"]),
        ("smollm", ["a", "  ", "1", "2", " ", " b"]),
    ],
)
def test_worked_examples(name, pieces):
    assert fast_split(["".join(pieces).encode()], name) == [piece.encode() for piece in pieces]


def test_letters_are_those_of_unicode_16():
    new_in_16, new_in_17 = "\u1c89", "\u088f"
    assert len(fast_split([f"a{new_in_16}".encode()], "gpt2")) == 1
    assert len(fast_split([f"a{new_in_17}".encode()], "gpt2")) == 2


def test_the_reference_and_the_names_need_only_the_standard_library():
    script = (
        "import sys, bpe_fast.reference, bpe_fast.split; assert not {'numpy', 'numba'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
