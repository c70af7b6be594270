"""Byte-pair encoding over NumPy arrays, for any alphabet. `bpe_fast.reference` is its readable twin.

Read reference.py first, then model.py. `training` learns merges, `encoding` applies them, and `split` cuts
text into words. jit.py and intrinsics.py say how a kernel is compiled, and what it may call.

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

# Imported on first use, so that `bpe_fast.reference` needs only the standard library.
_HOMES = {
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
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
