"""Unigram and SentencePiece's BPE, trained by that library."""

import io
import re
from collections.abc import Iterator
from typing import Any

from bese import progress
from bese.errors import InputError
from bese.tokenizers import Tokenizer
from bese.training.settings import Settings
from bese.training.text import Keeper, TrainingText

MAX_BYTES = 100_000_000
LONGEST_SENTENCE = 1000  # characters; the library skips, in silence, a sentence of more than 4,192 bytes
SENTENCE = re.compile(rf".{{1,{LONGEST_SENTENCE}}}(?= |\Z)|.{{1,{LONGEST_SENTENCE}}}", re.DOTALL)

COMMON_OPTIONS: dict[str, Any] = {
    "byte_fallback": True,
    "add_dummy_prefix": False,
    "pad_id": 0,
    "bos_id": 1,
    "eos_id": 2,
    "unk_id": 3,
    "hard_vocab_limit": False,
    "character_coverage": 0.999,
    "num_threads": 8,  # fixed, since the order of its floating-point sums follows the threads
    "minloglevel": 2,
}
RECIPE_OPTIONS: dict[str, dict[str, Any]] = {
    "challenge": {"normalization_rule_name": "nmt_nfkc", "split_digits": True},
    "exact": {
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    },
}


def learn_sentence_piece(text: TrainingText, settings: Settings) -> Tokenizer:
    import sentencepiece

    from bese.tokenizers.sentence_piece import ExactSentencePieceTokenizer, SentencePieceTokenizer

    batches = text.collect(Keeper, MAX_BYTES).batches
    # Sorted, so that the model depends on neither the documents' order nor the threads that read them.
    sentences = sorted(
        part for batch in batches for document in batch.to_list() for part in _sentences(document)
    )
    del batches
    proto = io.BytesIO()
    try:
        with progress.task("training", None, "pieces"):
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sentences),
                model_writer=proto,
                model_type=settings.model.removeprefix("sp-"),
                vocab_size=settings.size_before_specials,
                required_chars="\u2581",  # without this piece, a lone space would count three bytes
                **COMMON_OPTIONS,
                **RECIPE_OPTIONS[settings.recipe],
            )
        kind = ExactSentencePieceTokenizer if settings.recipe == "exact" else SentencePieceTokenizer
        return kind(proto.getvalue(), settings.special_tokens)
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            least = int(needed[1]) + len(settings.special_tokens)
            raise InputError(
                f"the corpus's characters and the bytes alone take {least:,} ids. Raise --vocab-size."
            ) from None
        raise InputError(
            f"SentencePiece cannot train on this corpus: {str(error).strip()}. Try --model bpe."
        ) from None


def _sentences(document: bytes) -> Iterator[str]:
    """The whole document, cut before spaces. Bytes that are not UTF-8 will have byte pieces anyway."""
    return (match[0] for match in SENTENCE.finditer(document.decode(errors="ignore")))
