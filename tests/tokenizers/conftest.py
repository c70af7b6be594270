import os
from pathlib import Path

import pytest

import bese
from tests.support import prose

KINDS = {
    "bpe": {},
    "bese-lossless": {"alphabet": "bese-lossless"},
    "case": {"alphabet": "bese-lossless", "transform": "case", "cross_words_after": 100},
    "whole-characters": {"whole_characters": True},
    "chars": {"model": "chars", "vocab_size": None},
    "wordpiece": {"model": "wordpiece"},
    "unigram": {"model": "unigram"},
    "sp-bpe": {"model": "sp-bpe"},
}


@pytest.fixture(scope="session", params=KINDS)
def any_kind(request):
    """Each kind of tokenizer, with a special token. All keep the whole of `prose`."""
    return bese.train(prose(60), **{"vocab_size": 318, "special_tokens": ["<|user|>"]} | KINDS[request.param])


@pytest.fixture(scope="session")
def models():
    """The folder of published tokenizers, which the repository may not hold."""
    if not os.environ.get("BESE_TEST_MODELS"):
        pytest.skip("set BESE_TEST_MODELS to the download of scripts/fetch_test_tokenizers.py")
    return Path(os.environ["BESE_TEST_MODELS"])


@pytest.fixture(scope="session")
def real_texts(web, multilingual):
    return [text[:3000] for text in web[::20] + multilingual[::8]]
