import subprocess
import sys

import pytest
import tiktoken
from hypothesis import given, settings

from bese.tokenizers.tiktoken_file import TIKTOKEN_PATTERNS
from bpe_fast import Batch, reference
from bpe_fast.batch import Scratch
from bpe_fast.split import split_batch
from tests.support import corpora


def fast_split(texts, name):
    return split_batch(Batch.of(texts), name, Scratch()).to_list()


@pytest.mark.parametrize("name", ["gpt2", "cl100k"])
@settings(max_examples=400)
@given(texts=corpora)
def test_pieces_equal_the_reference(name, texts):
    assert fast_split(texts, name) == [piece for text in texts for piece in reference.split(text, name)]


@pytest.mark.parametrize("name", ["gpt2", "cl100k"])
def test_pieces_equal_tiktokens(name, multilingual):
    # Given a token for each of our pieces, tiktoken returns just those tokens if it cuts where we do.
    texts = [text.encode() for text in multilingual]
    pieces = fast_split(texts, name)
    tokens = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *pieces])
    ranks = {token: rank for rank, token in enumerate(tokens)}
    peer = tiktoken.Encoding(name, pat_str=TIKTOKEN_PATTERNS[name], mergeable_ranks=ranks, special_tokens={})
    assert [token for text in multilingual for token in peer.encode_ordinary(text)] == [
        ranks[piece] for piece in pieces
    ]


def test_letters_are_those_of_unicode_16():
    new_in_16, new_in_17 = "\u1c89", "\u088f"
    assert len(fast_split([f"a{new_in_16}".encode()], "gpt2")) == 1
    assert len(fast_split([f"a{new_in_17}".encode()], "gpt2")) == 2


def test_the_reference_needs_only_the_standard_library():
    script = "import sys, bpe_fast.reference; assert not {'numpy', 'numba'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)
