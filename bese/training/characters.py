"""The character tokenizer: whichever characters the corpus has."""

import sys
import threading

import numpy as np

from bese.errors import InputError, warn
from bese.tokenizers.characters import CharacterTokenizer
from bese.tokenizers.specials import CONTROL_NAMES
from bese.training.settings import Settings
from bese.training.text import TrainingText
from bpe_fast import Batch


class CharacterCounter:
    def __init__(self) -> None:
        self.counts = np.zeros(sys.maxunicode + 1, np.int64)
        self._lock = threading.Lock()

    def add(self, batch: Batch) -> None:
        text = "".join(document.decode(errors="ignore") for document in batch.to_list())
        counts = np.bincount(np.frombuffer(text.encode("utf-32-le"), "<u4"))
        with self._lock:
            self.counts[: len(counts)] += counts


def learn_characters(text: TrainingText, settings: Settings) -> CharacterTokenizer:
    counts = text.collect(CharacterCounter, sys.maxsize).counts
    found = np.flatnonzero(counts)
    if len(found) == 0:
        raise InputError("the corpus has no UTF-8 character. Use --model bpe, which takes any bytes.")
    room = settings.size_before_specials - len(CONTROL_NAMES)
    if settings.vocab_size and len(found) > room:
        warn(
            f"only the commonest {room:,} of {len(found):,} characters fit the vocabulary; the rest become "
            "<unk>."
        )
        found = np.sort(found[np.argsort(-counts[found], kind="stable")[:room]])
    return CharacterTokenizer("".join(map(chr, found.tolist())), settings.special_tokens)
