"""This package trains and runs byte-pair encoding over NumPy arrays, for any alphabet.

Read reference.py first: it is the same BPE in plain Python, and the fast code must give its results. Then
read batch.py and model.py, which hold the texts and the merges. The folder `split` cuts texts into pieces,
`training` learns merges, and `encoding` applies them. jit.py and intrinsics.py say how a kernel is compiled
and what it may call.

The code uses these terms throughout:

- A *symbol* is a token that no merge made. It is one byte, unless a `Spelling` gives bytes longer codes.
- A *token* is a symbol or the result of a merge, numbered in that order. Callers see its *id*, which is the
  same number unless the model says otherwise.
- A *piece* is a part of a text that merges stay within, such as a word with its leading space.
- A *kernel* is a function that Numba compiles to machine code. It allocates nothing and checks no bounds.

>>> from bpe_fast import Batch, Decoder, Encoder, Model, train
>>> texts = Batch.of([b"low lower lowest"])
>>> model = Model(train([texts], vocab_size=259, split="gpt2"), split="gpt2")
>>> ids, offsets = Encoder(model).encode(texts)
>>> ids.tolist()
[257, 258, 101, 114, 258, 101, 115, 116]
>>> Decoder(model).decode(ids, offsets).to_list()
[b'low lower lowest']
"""

import importlib
from typing import TYPE_CHECKING

# These names are imported on first use, so that `bpe_fast.reference` needs only the standard library.
_MODULE_OF = {
    "Batch": "batch",
    "Decoder": "decoder",
    "Encoder": "encoding.encoder",
    "Model": "model",
    "Spelling": "spelling",
    "train": "training.trainer",
}
__all__ = ["Batch", "Decoder", "Encoder", "Model", "Spelling", "train"]

if TYPE_CHECKING:
    from bpe_fast.batch import Batch
    from bpe_fast.decoder import Decoder
    from bpe_fast.encoding.encoder import Encoder
    from bpe_fast.model import Model
    from bpe_fast.spelling import Spelling
    from bpe_fast.training.trainer import train


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
