"""This module trains Unigram and SentencePiece's BPE, through the sentencepiece library."""

import io
import logging
import re
from typing import Any

import sentencepiece

from bese import progress
from bese.display import count_of
from bese.errors import InputError
from bese.tokenizer_training.characters import warn_of_bad_bytes
from bese.tokenizer_training.settings import Settings
from bese.tokenizer_training.text import TextCollector, TrainingText
from bese.tokenizers import Tokenizer
from bese.tokenizers.own_file import markers_of
from bese.tokenizers.sentence_piece.reading import build_tokenizer
from bese.tokenizers.sentence_piece.vocabulary import PieceVocabulary

MAX_BYTES = 100_000_000  # the default of --max-bytes
LIBRARY_LIMIT = 4192  # the library silently skips a sentence of more bytes
LONGEST_SENTENCE = 1000  # so many characters are always within that limit
# A "sentence" is what the library takes at once. Ours ends before a space if it can.
SENTENCE = re.compile(rf".{{1,{LONGEST_SENTENCE}}}(?= |\Z)|.{{1,{LONGEST_SENTENCE}}}", re.DOTALL)
BAD_BYTE = re.compile("[\udc80-\udcff]")
# The library also skips a sentence that holds U+2585, its own sign for an unknown character.
UNLEARNABLE = re.compile("[\u2585\udc80-\udcff]")

COMMON_OPTIONS: dict[str, Any] = {
    "byte_fallback": True,
    "add_dummy_prefix": False,
    "pad_id": 0,
    "bos_id": 1,
    "eos_id": 2,
    "unk_id": 3,
    "hard_vocab_limit": False,
    "character_coverage": 0.999,
    "required_chars": "\u2581",  # without this piece, a lone space would count three bytes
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

logger = logging.getLogger(__name__)


def learn_sentence_piece(text: TrainingText, settings: Settings) -> Tokenizer:
    exact, model_file = settings.recipe == "exact", io.BytesIO()
    sentences = _read_sentences(text, exact)
    options = COMMON_OPTIONS | RECIPE_OPTIONS[settings.recipe]
    if symbols := [marker for marker in markers_of(settings.transform) if not marker.isascii()]:
        options["user_defined_symbols"] = symbols
    try:
        with progress.task("training", None, "pieces"):
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sentences),
                model_writer=model_file,
                model_type=settings.model.removeprefix("sp-"),
                vocab_size=settings.size_before_specials,
                **options,
            )
        return build_tokenizer(
            PieceVocabulary(model_file.getvalue()), settings.transform, settings.special_tokens, exact
        )
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            least = int(needed[1]) + len(settings.special_tokens)
            raise InputError(
                f"the corpus's characters and the bytes alone take {least:,} ids. Raise --vocab-size."
            ) from None
        raise InputError(
            f"SentencePiece cannot train on this corpus: {str(error).strip()}. Try --model bpe."
        ) from None


def _read_sentences(text: TrainingText, cut_up: bool) -> list[str]:
    """Return what the library learns from."""
    documents = [
        document.decode(errors="surrogateescape")
        for batch in text.collect(TextCollector, MAX_BYTES).batches
        for document in batch.to_list()
    ]
    warn_of_bad_bytes(sum(len(BAD_BYTE.findall(document)) for document in documents))
    sentences: list[str] = []
    usable = documents if cut_up else _short_documents(documents)
    for document in usable:
        for part in filter(None, UNLEARNABLE.split(document)):
            sentences += SENTENCE.findall(part) if cut_up else [part]
    # They are sorted, so that the model depends on neither the documents' order nor the threads.
    return sorted(sentences)


def _short_documents(documents: list[str]) -> list[str]:
    """Return the short documents. The challenge hands the library whole ones, so it skips the long ones."""
    short = [text for text in documents if len(text.encode(errors="surrogateescape")) <= LIBRARY_LIMIT]
    if not any(short):
        raise InputError(
            f"--recipe challenge skips documents of more than {LIBRARY_LIMIT:,} bytes, as the challenge "
            "does, and the corpus has no others. Cut it up, as --txt-documents does, or leave out --recipe."
        )
    if skipped := len(documents) - len(short):
        logger.info(
            f"skipping {skipped:,} of {count_of(len(documents), 'document')}, as the challenge's recipe does "
            f"with those of more than {LIBRARY_LIMIT:,} bytes"
        )
    return short
