"""Hugging Face's `tokenizer.json`, for byte-level models."""

import itertools
import json
import operator
from typing import Any

import numpy as np

from bese.formats.files import typed_field
from bese.tokenizers.base import Tokenizer
from bese.tokenizers.models.bpe import BpeModel, foreign_bpe
from bese.tokenizers.specials import MAX_SPECIAL_BYTES, Specials
from bese.tokenizers.tiktoken_file import TIKTOKEN_PATTERNS
from bpe_fast.model import MAX_TOKENS, Model

# The format writes a printable byte as itself, and the others as the characters from U+0100 on.
_HIDDEN = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
BYTE_CHARACTERS = [chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte) for byte in range(256)]

# Its regex engine reads `{1,3}+` as a repeat of a repeat, where tiktoken reads a possessive.
CL100K_PATTERN = TIKTOKEN_PATTERNS["cl100k"].replace("{1,3}+", "{1,3}").replace("$", r"\z")
SPLITS_BY_PATTERN = {
    CL100K_PATTERN: "cl100k",
    TIKTOKEN_PATTERNS["cl100k"].replace("{1,3}+", "{1,3}"): "cl100k",
    TIKTOKEN_PATTERNS["gpt2"]: "gpt2",
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+": "gpt2",
}
ROLE_NAMES = {
    "bos": ("<bos>", "<s>", "<|bos|>", "<|begin_of_text|>", "<|startoftext|>", "[BOS]", "<|endoftext|>"),
    "eos": ("<eos>", "</s>", "<|eos|>", "<|end_of_text|>", "[EOS]", "<|endoftext|>"),
    "pad": ("<pad>", "<|pad|>", "[PAD]"),
}


def parse_hugging_face(record: dict[str, Any]) -> Tokenizer:
    """Raises ValueError with the cause, or the name of the feature that is not supported."""
    model = typed_field(record, "model", dict)
    _refuse_features(record, model)
    split = _parse_split(record.get("pre_tokenizer"))
    vocab = typed_field(model, "vocab", dict)
    if missing := set(BYTE_CHARACTERS) - vocab.keys():
        raise ValueError(f"a vocabulary that lacks {len(missing)} of the 256 bytes is not supported")
    if (
        set(map(type, vocab.values())) != {int}
        or not 0 <= min(vocab.values()) <= max(vocab.values()) < MAX_TOKENS
    ):
        raise ValueError(f"the ids in its vocabulary must be whole numbers from 0 to {MAX_TOKENS - 1:,}")

    # Loading counts towards an export's time, so no step here is a Python loop over the tokens.
    parts = _merged_parts(typed_field(model, "merges", list))
    names = [*BYTE_CHARACTERS, *map(operator.add, parts[::2], parts[1::2])]
    try:
        ids, part_ids = (
            np.fromiter(map(vocab.__getitem__, some), np.int64, len(some)) for some in (names, parts)
        )
    except KeyError as error:
        raise ValueError(
            f"a merge joins or makes {error.args[0]!r:.60}, which is not in the vocabulary"
        ) from None
    all_ids = np.fromiter(vocab.values(), np.int64, len(vocab))
    if np.bincount(all_ids).max() > 1:
        raise ValueError(f"two tokens share the id {np.bincount(all_ids).argmax()}")
    numbers = np.full(all_ids.max() + 1, -1)  # each id's place in the merge order
    numbers[ids] = np.arange(len(ids))
    for twice in np.flatnonzero(numbers[ids] != np.arange(len(ids))):
        raise ValueError(f"several merges that make one token ({names[twice]!r:.60}) are not supported")

    leftovers = dict(sorted(itertools.compress(vocab.items(), (numbers[all_ids] < 0).tolist())))
    specials = _parse_specials(record, leftovers, int(ids.max()))
    return Tokenizer(foreign_bpe(Model(numbers[part_ids].reshape(-1, 2), split=split, ids=ids), specials))


def _merged_parts(merges: list[Any]) -> list[str]:
    """Left, right, left, right and so on. Older files write a merge as one string."""
    kinds = set(map(type, merges))
    if kinds == {str} and set(map(str.count, merges, itertools.repeat(" "))) == {1}:
        return " ".join(merges).split(" ")
    if kinds <= {list} and set(map(len, merges)) <= {2}:
        parts = list(itertools.chain.from_iterable(merges))
        if set(map(type, parts)) <= {str}:
            return parts
    raise ValueError("each merge must be two tokens")


def _refuse_features(record: dict[str, Any], model: dict[str, Any]) -> None:
    kind = model.get("type", "BPE" if "merges" in model else "unnamed")
    if kind != "BPE":
        raise ValueError(f"the model type {kind} is not supported, only byte-level BPE")
    for name in "normalizer", "truncation", "padding":
        if record.get(name) and record[name] != {"type": "Sequence", "normalizers": []}:
            raise ValueError(f"its {name} ({_type_name(record[name])}) is not supported")
    for name in (
        "dropout",
        "continuing_subword_prefix",
        "end_of_word_suffix",
        "byte_fallback",
        "ignore_merges",
    ):
        if model.get(name):
            raise ValueError(f"its model's {name} is not supported")
    if record.get("decoder") and _type_name(record["decoder"]) != "ByteLevel":
        raise ValueError(f"its decoder ({_type_name(record['decoder'])}) is not supported")


def _type_name(part: Any) -> str:
    return str(part.get("type", "set")) if isinstance(part, dict) else "none"


def _parse_split(pre_tokenizer: Any) -> str:
    is_sequence = _type_name(pre_tokenizer) == "Sequence"
    steps = typed_field(pre_tokenizer, "pretokenizers", list) if is_sequence else [pre_tokenizer]
    match steps:
        case [*_, {"type": "ByteLevel", "add_prefix_space": True}]:
            raise ValueError("its pre_tokenizer's add_prefix_space is not supported")
        case [{"type": "ByteLevel", **options}]:
            return "gpt2" if options.get("use_regex", True) else "none"
        case [
            {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"},
            {"type": "ByteLevel", "use_regex": False},
        ]:
            if pattern not in SPLITS_BY_PATTERN:
                raise ValueError(f"its Split pattern {pattern} is not supported, only gpt2's and cl100k's")
            return SPLITS_BY_PATTERN[pattern]
    raise ValueError(f"its pre_tokenizer ({', '.join(map(_type_name, steps))}) is not supported")


def _parse_specials(record: dict[str, Any], leftovers: dict[str, int], last_id: int) -> Specials:
    """`leftovers` are in the vocabulary, but no text produces them."""
    tokens = {}
    for added in typed_field(record, "added_tokens", list) if record.get("added_tokens") else []:
        text = typed_field(added, "content", str)
        if not added.get("special") or not 0 < len(text.encode()) <= MAX_SPECIAL_BYTES:
            raise ValueError(
                f"added_tokens that are not short special tokens ({text!r:.60}) are not supported"
            )
        tokens[text] = typed_field(added, "id", int)
    controls = {name: token for name, token in leftovers.items() if token not in tokens.values()}
    named = controls | tokens
    bos, eos, pad = (
        next((named[name] for name in names if name in named), None) for names in ROLE_NAMES.values()
    )
    if bos is None:
        bos = controls["<bos>"] = max([last_id, *named.values()]) + 1
    for text, token in list(tokens.items()):
        if token in (eos, pad) and token != bos:  # these mark no text, as ours do not
            controls[text] = tokens.pop(text)
    return Specials(bos, eos, pad, None, controls, tokens)


def write_hugging_face(tokenizer: BpeModel) -> bytes:
    """Control tokens go in the vocabulary only, so that the library too reads their text as text."""
    if tokenizer.kind != "bpe":
        raise ValueError("the library's WordPiece works on characters, and from 1.0 on refuses bytes")
    names = {
        token: text.decode("latin-1").translate(BYTE_CHARACTERS)
        for token, text in tokenizer.token_bytes().items()
    }
    merges = [[names[left], names[right]] for left, right in tokenizer.merges]
    names |= {token: text for text, token in tokenizer.specials.ids.items()}
    vocab = {name: token for token, name in sorted(names.items())}
    if len(vocab) < len(names):
        twice = next(name for token, name in names.items() if vocab[name] != token)
        raise ValueError(f"two of its tokens would both be named {twice!r}")

    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    pre_tokenizer: dict[str, Any] = byte_level | {"use_regex": tokenizer.split == "gpt2"}
    if tokenizer.split == "cl100k":
        split = {
            "type": "Split",
            "pattern": {"Regex": CL100K_PATTERN},
            "behavior": "Isolated",
            "invert": False,
        }
        pre_tokenizer = {"type": "Sequence", "pretokenizers": [split, pre_tokenizer]}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    record = {
        "version": "1.0",
        **dict.fromkeys(("truncation", "padding", "normalizer", "post_processor")),
        "added_tokens": [
            {"id": token, "content": text, **flags} for text, token in tokenizer.specials.tokens.items()
        ],
        "pre_tokenizer": pre_tokenizer,
        "decoder": byte_level | {"use_regex": False},
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }
    return json.dumps(record, ensure_ascii=False).encode()
