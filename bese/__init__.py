"""Train tokenizers, export training shards, and verify bits per byte.

The names below are the whole public API, with `bese.gpt`, `bese.submission` and `bpe_fast`.
To learn the code, read workflows/demo.py first: it calls each of them in turn.

>>> import bese
>>> tokenizer = bese.train("low lower lowest", vocab_size=263)
>>> [tokenizer.vocab[token] for token in tokenizer.encode("lower")]
['low', 'e', 'r']
"""

import importlib
from typing import TYPE_CHECKING

# Each name is imported from its module on first use, so that `bese --help` does not load Numba.
_MODULE_OF = {
    "BeseWarning": "errors",
    "InputError": "errors",
    "Location": "corpus.options",
    "ReadOptions": "corpus.options",
    "Report": "verifier",
    "Tokenizer": "tokenizers",
    "export": "exporter",
    "load": "tokenizers",
    "train": "tokenizer_training",
    "verify": "verifier",
}
__all__ = [
    "BeseWarning",
    "InputError",
    "Location",
    "ReadOptions",
    "Report",
    "Tokenizer",
    "export",
    "load",
    "train",
    "verify",
]

if TYPE_CHECKING:
    from bese.corpus.options import Location, ReadOptions
    from bese.errors import BeseWarning, InputError
    from bese.exporter import export
    from bese.tokenizer_training import train
    from bese.tokenizers import Tokenizer, load
    from bese.verifier import Report, verify


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
