"""This module fills in the defaults of `bese.train`, and refuses impossible arguments before any work."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from bese.alphabets import ALPHABETS, Alphabet
from bese.errors import InputError, check_choice, check_count
from bese.tokenizers import Tokenizer, load
from bese.tokenizers.models.bpe import BpeModel
from bese.tokenizers.own_file import alphabet_behind, markers_of
from bese.tokenizers.pipeline import check_split_argument
from bese.tokenizers.specials import CONTROL_NAMES, check_special_texts
from bese.tokenizers.transforms import TRANSFORMS
from bpe_fast.model import MAX_TOKENS

MODELS = ("bpe", "chars", "wordpiece", "unigram", "sp-bpe")
SENTENCEPIECE_MODELS = ("unigram", "sp-bpe")
RECIPES = ("exact", "challenge")
BYTES_VOCAB_SIZE, BESE_VOCAB_SIZE = 1024, 288  # the defaults


@dataclass(frozen=True)
class Settings:
    model: str
    alphabet: Alphabet
    split: str
    vocab_size: int  # with "chars", 0 keeps every character
    special_tokens: tuple[str, ...]
    recipe: str
    transform: str
    cross_words_after: int | None
    whole_characters: bool
    base: Tokenizer | None = None  # the tokenizer to extend

    @property
    def size_before_specials(self) -> int:
        return self.vocab_size - len(self.special_tokens)


def check_settings(
    model: str,
    alphabet: str,
    split: str | None,
    vocab_size: int | None,
    special_tokens: Sequence[str],
    recipe: str,
    transform: str = "none",
    cross_words_after: int | None = None,
    whole_characters: bool = False,
) -> Settings:
    """Return the settings for these arguments of `bese.train`, or raise InputError."""
    check_choice("model", model, MODELS)
    check_choice("alphabet", alphabet, ALPHABETS)
    check_split_argument(split)
    check_choice("recipe", recipe, RECIPES)
    check_choice("transform", transform, TRANSFORMS)
    check_count("the vocabulary size", vocab_size, least=1, most=MAX_TOKENS)
    if not isinstance(whole_characters, bool):
        raise InputError(f"whole_characters is {whole_characters!r:.40}. Give True or False.")
    crosses_words = cross_words_after is not None
    if model != "bpe" and alphabet != "bytes":
        raise InputError(f"only --model bpe takes the {alphabet} alphabet. Leave out --alphabet.")
    if model != "bpe" and (crosses_words or whole_characters):
        raise InputError("only --model bpe takes --cross-words-after and --whole-characters. Leave them out.")
    if model not in ("bpe", "wordpiece") and split not in (None, "none"):
        raise InputError(f"--model {model} takes no split. Leave out --split.")
    if model not in SENTENCEPIECE_MODELS and recipe != "exact":
        raise InputError("--recipe is for SentencePiece. Add --model sp-bpe, or leave it out.")
    if recipe != "exact" and transform == "case":
        raise InputError(
            "--recipe challenge applies NFKC, which can make capitals that --transform case would take for "
            "its markers. Use caseops, or leave out --recipe."
        )
    if whole_characters and alphabet != "bytes":
        raise InputError("--whole-characters needs the bytes alphabet. Leave out --alphabet.")
    if crosses_words and split == "none":
        raise InputError("with --split none every merge crosses words. Leave out one of the two flags.")
    try:
        chosen_alphabet = alphabet_behind(transform, alphabet)
    except ValueError as error:
        raise InputError(f"{error}, since it drops case. Use --alphabet bytes or bese-lossless.") from None

    specials = _check_specials(special_tokens)
    default_split = "gpt2" if alphabet == "bytes" or crosses_words else "none"
    size = int(vocab_size or _default_size(model, alphabet))
    if model == "chars":
        base_size = len(CONTROL_NAMES) + len(markers_of(transform)) + 1
    else:
        base_size = chosen_alphabet.spelling.size
    if size and size < base_size + len(specials):
        raise InputError(
            f"a vocabulary of {size} is too small: the alphabet, control and special tokens alone take "
            f"{base_size + len(specials)} ids. Raise --vocab-size."
        )
    if cross_words_after is not None:
        check_count("--cross-words-after", cross_words_after)
        if not base_size <= cross_words_after <= size:
            raise InputError(
                f"--cross-words-after is {cross_words_after:,}. Give a number from {base_size:,} to "
                f"{size:,}: it counts the alphabet's ids, and cannot pass --vocab-size."
            )
        cross_words_after = min(int(cross_words_after), size - len(specials))
    return Settings(
        model=model,
        alphabet=chosen_alphabet,
        split=split or default_split,
        vocab_size=size,
        special_tokens=specials,
        recipe=recipe,
        transform=transform,
        cross_words_after=cross_words_after,
        whole_characters=whole_characters,
    )


def check_extension(
    settings: Settings, extend: Tokenizer | str | os.PathLike, vocab_size: int | None, split: str | None
) -> Settings:
    """Return the settings for extending a tokenizer. `split` is for a rank file that we do not know."""
    if settings != check_settings("bpe", "bytes", split, None, (), "exact"):
        raise InputError(
            "--extend keeps the tokenizer's own stages and special tokens. Leave out their flags."
        )
    base = extend if isinstance(extend, Tokenizer) else load(extend, split=split)
    if split not in (None, base.split):
        raise InputError(f"the tokenizer's split is {base.split}. Leave out --split.")
    if not isinstance(base.model, BpeModel) or base.model.kind != "bpe":
        raise InputError(
            f"only a byte-level BPE that our kernels run can be extended, and not "
            f"this one ({base.description}). Train a new one."
        )
    check_count("the vocabulary size", vocab_size, least=1, most=MAX_TOKENS)
    if vocab_size is None or vocab_size <= base.vocab_size:
        raise InputError(
            f"the tokenizer has {base.vocab_size:,} ids. Give a --vocab-size above that, "
            "for all ids together."
        )
    return replace(settings, base=base, vocab_size=int(vocab_size))


def _default_size(model: str, alphabet: str) -> int:
    if model == "chars":
        return 0
    return BYTES_VOCAB_SIZE if alphabet == "bytes" else BESE_VOCAB_SIZE


def _check_specials(special_tokens: object) -> tuple[str, ...]:
    if isinstance(special_tokens, Mapping):
        raise InputError(
            "special_tokens gives ids, but special tokens always take the last ids, in the order given. "
            "Give a list of their texts."
        )
    if isinstance(special_tokens, str | bytes) or not isinstance(special_tokens, Iterable):
        raise InputError("special_tokens is not a list. Give a list of strings, even for one.")
    # A set has no order of its own, and the ids must not change from run to run.
    specials = tuple(
        sorted(special_tokens, key=str) if isinstance(special_tokens, set | frozenset) else special_tokens
    )
    try:
        check_special_texts(specials)
    except ValueError as error:
        raise InputError(f"{error}. Change the special tokens.") from None
    return specials
