"""This module writes a byte-level BPE as a tokenizer.json or a rank file, with the same ids."""

import base64
import json
from typing import Any

import numpy as np

from bese.tokenizers.models.bpe import BpeModel
from bese.tokenizers.published.rank_file import parse_rank_lines, ranked_bpe
from bese.tokenizers.published.vocabulary import BYTE_CHARACTERS, FLAGS, ROLES_FIELD, find_roles
from bese.tokenizers.specials import CONTROL_NAMES
from bpe_fast.split import SPLITS

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def write_tokenizer_json(model: BpeModel) -> bytes:
    """Our control tokens go in the vocabulary only, so that the library too reads their text as text."""
    if model.kind != "bpe":
        raise ValueError("the library's WordPiece works on characters, and from 1.0 on refuses bytes")
    specials = model.specials
    names = {
        token: text.decode("latin-1").translate(BYTE_CHARACTERS)
        for token, text in model.token_bytes().items()
    }
    merges = named_merges(model, names)
    names |= {token: text for text, token in specials.ids.items()}
    vocab = {name: token for token, name in sorted(names.items())}
    if len(vocab) < len(names):
        twice = next(name for token, name in names.items() if vocab[name] != token)
        raise ValueError(f"two of its tokens would both be named {twice!r}")

    record = byte_level_record(vocab, merges, model.split)
    if model.bpe.whole_pieces:
        record["model"]["ignore_merges"] = True
    record["added_tokens"] = [
        added_token(text, token, special=True)
        for text, token in specials.ids.items()
        if text in specials.tokens or (token in (specials.eos, specials.pad) and text not in CONTROL_NAMES)
    ]
    found = find_roles(record, specials.ids)
    roles = {"bos": specials.bos, "eos": specials.eos, "pad": specials.pad}
    if unusual := {role: token for role, token in roles.items() if token not in (None, found.get(role))}:
        record["model"][ROLES_FIELD] = {
            f"{role}_token": names[token] for role, token in unusual.items() if token is not None
        }
    return json.dumps(record, ensure_ascii=False).encode()


def named_merges(model: BpeModel, names: dict[int, str]) -> list[list[str]]:
    """Return the names of the two parts of each merge, in the order in which the merges apply."""
    merges = [[names[left], names[right]] for left, right in model.merges]
    return merges if model.bpe.ranks is None else [merges[index] for index in np.argsort(model.bpe.ranks)]


def write_rank_file(model: BpeModel) -> bytes:
    if model.kind != "bpe":
        raise ValueError("tiktoken merges by rank, and WordPiece takes the longest match")
    lines = (
        b"%s %d\n" % (base64.b64encode(text), token) for token, text in sorted(model.token_bytes().items())
    )
    content = b"".join(lines)
    read_back = ranked_bpe(*parse_rank_lines(content), model.split)
    if not np.array_equal(read_back.ids[read_back.merges], model.bpe.ids[model.bpe.merges]):
        raise ValueError("its ids do not follow its merge order, and a rank must be both")
    return content


def byte_level_record(vocab: dict[str, int], merges: list[Any], split: str) -> dict[str, Any]:
    """Return the tokenizer.json of a byte-level BPE with no added tokens."""
    pre_tokenizer: dict[str, Any] = BYTE_LEVEL | {"use_regex": split == "gpt2"}
    if split not in ("gpt2", "none"):
        step = {
            "type": "Split",
            "pattern": {"Regex": SPLITS[split].pattern},
            "behavior": "Isolated",
            "invert": False,
        }
        pre_tokenizer = {"type": "Sequence", "pretokenizers": [step, pre_tokenizer]}
    return {
        "version": "1.0",
        **dict.fromkeys(("truncation", "padding", "normalizer", "post_processor")),
        "added_tokens": [],
        "pre_tokenizer": pre_tokenizer,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }


def added_token(text: str, token: int, **flags: bool) -> dict[str, Any]:
    return {"id": token, "content": text, **dict.fromkeys(FLAGS, False), **flags}
