"""The character tokenizer has one token for each character that the corpus has."""

import sys
import threading

import numpy as np

from bese.display import count_of
from bese.errors import InputError, warn
from bese.tokenizer_training.settings import Settings
from bese.tokenizer_training.text import TrainingText
from bese.tokenizers.models.characters import CharacterModel
from bese.tokenizers.own_file import markers_of
from bese.tokenizers.specials import CONTROL_NAMES
from bpe_fast import Batch

BAD_BYTES = slice(0xDC80, 0xDD00)  # "surrogateescape" decodes a byte that is not UTF-8 to one of these


class CharacterCounter:
    def __init__(self) -> None:
        self.counts = np.zeros(sys.maxunicode + 1, np.int64)
        self._lock = threading.Lock()

    def add(self, batch: Batch) -> None:
        """Add the batch's characters to `counts`, by code point. Many threads may call this at once."""
        text = "".join(document.decode(errors="surrogateescape") for document in batch.to_list())
        counts = np.bincount(np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4"))
        with self._lock:
            self.counts[: len(counts)] += counts


def learn_characters(text: TrainingText, settings: Settings) -> CharacterModel:
    counts = text.collect(CharacterCounter, sys.maxsize).counts
    bad_bytes = int(counts[BAD_BYTES].sum())
    counts[BAD_BYTES] = 0
    if not counts.any():
        raise InputError("the corpus has no UTF-8 character. Use --model bpe, which takes any bytes.")
    warn_of_bad_bytes(bad_bytes)
    markers = [ord(marker) for marker in markers_of(settings.transform)]
    counts[markers] = counts.max() + 1  # a transform's markers must be in the vocabulary, however rare
    found, room = np.flatnonzero(counts), settings.size_before_specials - len(CONTROL_NAMES)
    if settings.vocab_size and len(found) > room:
        warn(
            f"only the commonest {room:,} of {len(found):,} characters fit the vocabulary; the rest become "
            "<unk>."
        )
        found = np.sort(found[np.argsort(-counts[found], kind="stable")[:room]])
    return CharacterModel("".join(map(chr, found.tolist())), settings.special_tokens)


def warn_of_bad_bytes(count: int) -> None:
    if count:
        warn(
            f"nothing is learned from {count_of(count, 'byte')} of the corpus that are not UTF-8. Give the "
            "right --encoding, or use --model bpe, which takes any bytes."
        )
