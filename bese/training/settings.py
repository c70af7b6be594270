"""What to train: the defaults filled in, and every impossible wish refused before any work."""

from collections.abc import Sequence
from dataclasses import dataclass

from bese.alphabets import ALPHABETS, Alphabet
from bese.errors import InputError, check_choice, check_count
from bese.tokenizers.specials import CONTROL_NAMES, check_special_texts
from bpe_fast.model import MAX_TOKENS
from bpe_fast.split import SPLITS

MODELS = ("bpe", "chars", "wordpiece", "unigram", "sp-bpe")
SENTENCEPIECE_MODELS = ("unigram", "sp-bpe")
RECIPES = ("exact", "challenge")


@dataclass(frozen=True)
class Settings:
    model: str
    alphabet: Alphabet
    split: str
    vocab_size: int  # 0 for as many characters as there are
    special_tokens: tuple[str, ...]
    recipe: str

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
) -> Settings:
    check_choice("model", model, MODELS)
    check_choice("alphabet", alphabet, ALPHABETS)
    check_choice("split", "none" if split is None else split, SPLITS)
    check_choice("recipe", recipe, RECIPES)
    check_count("the vocabulary size", vocab_size, least=1, most=MAX_TOKENS)
    if model != "bpe" and alphabet != "bytes":
        raise InputError(f"only --model bpe takes the {alphabet} alphabet. Leave out --alphabet.")
    if model not in ("bpe", "wordpiece") and split not in (None, "none"):
        raise InputError(f"--model {model} takes no split. Leave out --split.")
    if model not in SENTENCEPIECE_MODELS and recipe != "exact":
        raise InputError("--recipe is for SentencePiece. Add --model sp-bpe, or leave it out.")
    if isinstance(special_tokens, str):
        raise InputError("special_tokens is one string. Give a list of them.")
    specials = tuple(special_tokens)
    try:
        check_special_texts(specials)
    except ValueError as error:
        raise InputError(f"{error}. Change the special tokens.") from None

    default_split, default_size = ("gpt2", 1024) if alphabet == "bytes" else ("none", 288)
    size = int(vocab_size or (0 if model == "chars" else default_size))
    base = len(CONTROL_NAMES) + 1 if model == "chars" else ALPHABETS[alphabet].spelling.size
    if size and size < base + len(specials):
        raise InputError(
            f"a vocabulary of {size} is too small: the alphabet, control and special tokens alone take "
            f"{base + len(specials)} ids. Raise --vocab-size."
        )
    return Settings(model, ALPHABETS[alphabet], split or default_split, size, specials, recipe)
