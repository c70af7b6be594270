"""This module reads the ids of any tokenizer.json: its vocabulary, its added tokens, and BOS and EOS."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bese.formats.files import typed_field
from bese.tokenizers.added_tokens import AddedToken
from bese.tokenizers.specials import MAX_SPECIAL_BYTES, Specials
from bpe_fast.model import MAX_TOKENS

ROLES_FIELD = "role_to_token"
ROLE_NAMES = {
    "bos": ("<bos>", "<s>", "<|bos|>", "<|begin_of_text|>", "<|startoftext|>", "[BOS]", "<|endoftext|>"),
    "eos": ("<eos>", "</s>", "<|eos|>", "<|end_of_text|>", "[EOS]", "<|endoftext|>"),
    "pad": ("<pad>", "<|pad|>", "[PAD]"),
}
FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")
SWITCHES = {
    *FLAGS, "add_prefix_space", "use_regex", "individual_digits", "invert", "ignore_merges", "byte_fallback",
    "byte_level",
}  # fmt: skip

# A byte-level file writes a printable byte as itself, and the others as the characters from U+0100 on.
_HIDDEN = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
BYTE_CHARACTERS = [chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte) for byte in range(256)]
_TO_LATIN_1 = dict.fromkeys(_HIDDEN, 256) | {ord(name): byte for byte, name in enumerate(BYTE_CHARACTERS)}


class NeedsLibrary(Exception):
    """The file is valid, but our stages cannot express the feature that the message names."""


class JsonVocabulary(NamedTuple):
    model_ids: dict[str, int]
    id_array: np.ndarray  # the values of `model_ids`
    added: list[AddedToken]

    @property
    def ids(self) -> Mapping[str, int]:
        return ChainMap({token.text: token.id for token in self.added}, self.model_ids)

    @property
    def special_ids(self) -> dict[str, int]:
        return {token.text: token.id for token in self.added if token.special}


def read_vocabulary(record: dict[str, Any]) -> JsonVocabulary:
    """Raise ValueError with the cause if the file is damaged."""
    model_ids = _model_ids(typed_field(record, "model", dict))
    _check_switches(record)
    return JsonVocabulary(model_ids, _checked_ids(model_ids), _added_tokens(record, model_ids))


def find_roles(record: dict[str, Any], candidates: Mapping[str, int]) -> dict[str, int]:
    """Return the ids of BOS, EOS and padding, where the file has them among `candidates`.

    The file's list of roles decides first, then its post-processor, then the usual names.
    """
    roles = {}
    for role, names in ROLE_NAMES.items():
        if found := [name for name in names if name in candidates]:
            roles[role] = candidates[found[0]]
    marks = post_processor_roles(record.get("post_processor"))
    roles |= {role: token for role, token in marks.items() if token in candidates.values()}
    listed = record.get(ROLES_FIELD) or record["model"].get(ROLES_FIELD) or {}
    for role in ROLE_NAMES:
        name = listed.get(f"{role}_token") if isinstance(listed, dict) else listed
        if name is not None:
            if not isinstance(name, str) or name not in candidates:
                raise ValueError(f"its {role}_token {name!r:.60} is not one of its special tokens")
            roles[role] = candidates[name]
    return roles


def specials_of(
    record: dict[str, Any], vocabulary: JsonVocabulary, controls: dict[str, int], unk: int | None = None
) -> Specials:
    """`controls` are in the vocabulary, but stand for no text. A file with no BOS gets a new id for it."""
    roles = find_roles(record, controls | vocabulary.special_ids)
    if "bos" not in roles:
        roles["bos"] = max([*vocabulary.model_ids.values(), *(token.id for token in vocabulary.added)]) + 1
        controls = controls | {"<bos>": roles["bos"]}
    return Specials.published(vocabulary.special_ids, controls, **roles, unk=unk)


def model_type(model: dict[str, Any]) -> str:
    """Return the model's type, which old files show only by their fields."""
    if "merges" in model or "unk_id" in model:
        return str(model.get("type", "BPE" if "merges" in model else "Unigram"))
    return str(model.get("type", "WordPiece" if "continuing_subword_prefix" in model else "WordLevel"))


def token_bytes(name: str) -> bytes | None:
    """Return the bytes that a name in a byte-level vocabulary stands for, or None if it stands for none."""
    try:
        return name.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return None


def steps_of(part: Any, key: str) -> list[dict[str, Any]]:
    """Return the steps of a normalizer, pre-tokenizer or other part. A Sequence lists them under `key`."""
    if not part:
        return []
    if typed_field(part, "type", str) != "Sequence":
        return [part]
    return [step for inner in typed_field(part, key, list) for step in steps_of(inner, key)]


def _check_switches(record: dict[str, Any]) -> None:
    """Refuse a switch that is neither true nor false, because the library's versions disagree on it."""
    added = typed_field(record, "added_tokens", list) if record.get("added_tokens") else []
    for part in record["model"], *steps_of(record.get("pre_tokenizer"), "pretokenizers"), *added:
        for name in SWITCHES.intersection(part if isinstance(part, dict) else ()):
            if part[name] is not None:
                typed_field(part, name, bool)


def _model_ids(model: dict[str, Any]) -> dict[str, int]:
    vocab = model.get("vocab")
    if isinstance(vocab, list) and all(type(row) is list and row and type(row[0]) is str for row in vocab):
        return {row[0]: token for token, row in enumerate(vocab)}  # Unigram lists pieces with their scores.
    return typed_field(model, "vocab", dict)


def _checked_ids(vocab: dict[str, Any]) -> np.ndarray:
    ids = np.array(list(vocab.values()) if set(map(type, vocab.values())) == {int} else [-1])
    if not 0 <= ids.min() <= ids.max() < MAX_TOKENS:
        raise ValueError(f"the ids in its vocabulary must be whole numbers from 0 to {MAX_TOKENS - 1:,}")
    counts = np.bincount(ids)
    if counts.max() > 1:
        raise ValueError(f"two tokens share the id {counts.argmax()}")
    return ids


def _added_tokens(record: dict[str, Any], model_ids: dict[str, int]) -> list[AddedToken]:
    """Return the added tokens. As in the library, a new token gets the next id, whatever the file says."""
    added: dict[str, AddedToken] = {}
    next_id = len(model_ids)
    for entry in record.get("added_tokens") or []:
        text = typed_field(entry, "content", str)
        if not 0 < len(text.encode()) <= MAX_SPECIAL_BYTES or text in added:
            raise ValueError(
                f"an added token must be 1 to {MAX_SPECIAL_BYTES:,} bytes and be listed once, "
                f"unlike {text!r:.60}"
            )
        token = model_ids.get(text, next_id)
        next_id += text not in model_ids
        added[text] = AddedToken(text, token, *(bool(entry.get(flag)) for flag in FLAGS))
    if next_id > len(model_ids) and not set(model_ids.values()).isdisjoint(range(len(model_ids), next_id)):
        raise ValueError(
            "its vocabulary has gaps, so the library would give an added token another token's id"
        )
    return list(added.values())


def post_processor_roles(post_processor: Any) -> dict[str, int]:
    """Return BOS if the post-processor puts exactly one token before a text, and EOS likewise after it."""
    marks = {}
    for step in steps_of(post_processor, "processors"):
        items: list[Any] = []  # None stands for the text.
        match step:
            case {"cls": [_, first], "sep": [_, last]}:
                items = [first, None, last]
            case {"single": list(template)}:
                items = [token for item in template for token in _template_ids(item, step)]
        if items.count(None) == 1:
            place = items.index(None)
            for role, some in ("bos", items[:place]), ("eos", items[place + 1 :]):
                if len(some) == 1 and type(some[0]) is int:
                    marks[role] = some[0]
    return marks


def _template_ids(item: Any, template: dict[str, Any]) -> list[Any]:
    match item:
        case {"SpecialToken": {"id": str(name)}}:
            special_tokens = typed_field(template, "special_tokens", dict)
            return typed_field(typed_field(special_tokens, name, dict), "ids", list)
        case {"ids": list(ids)}:  # version 2.0
            return ids
    return [None]
