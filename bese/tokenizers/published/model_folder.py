"""A Hugging Face model folder, or a vocab.json with its merges.txt, becomes one tokenizer.json.

That one file is what an export copies, and Hugging Face's library still reads it.
"""

import copy
import json
from pathlib import Path
from typing import Any

from bese.formats.files import parse_json_object, read_file, text_encoding, typed_field
from bese.tokenizers.published.vocabulary import FLAGS, ROLE_NAMES, ROLES_FIELD, find_roles, read_vocabulary
from bese.tokenizers.published.writing import added_token, byte_level_record
from bese.tokenizers.specials import Specials

# The first of these that a folder holds is its tokenizer.
TOKENIZER_FILES = (
    "tokenizer.json",
    "vocab.json",
    "encoder.json",
    "tekken.json",
    "tokenizer.model",
    "spiece.model",
    "*.tiktoken",
)
SETTINGS_FILES = ("config", "special_tokens_map", "added_tokens", "tokenizer_config")
FOLDER_FILES = (*TOKENIZER_FILES, "merges.txt", "vocab.bpe", *(f"{name}.json" for name in SETTINGS_FILES))
# vocab.json and merges.txt leave the rest to the class that tokenizer_config.json names.
GPT2_CLASSES = ("GPT2", "Roberta", "Bart", "Longformer", "Whisper", "CodeGen", "Deberta", "LED")


def find_tokenizer_file(path: Path) -> Path:
    """Return the file that a path stands for. Raise ValueError if a folder has none, or two of one kind."""
    if not path.is_dir():
        vocab = path.with_name("vocab.json") if path.name == "merges.txt" else path
        return vocab if path.is_file() and vocab.is_file() else path
    for pattern in TOKENIZER_FILES:
        found = sorted(path.glob(pattern))
        if len(found) > 1:
            raise ValueError(f"the folder holds both {found[0].name} and {found[1].name}")
        if found:
            return found[0]
    raise ValueError(f"the folder holds none of {', '.join(TOKENIZER_FILES)}")


def files_of(path: Path) -> list[Path]:
    """Return the files that may hold the tokenizer at `path`, which must load."""
    file = find_tokenizer_file(path)
    merges = merges_beside(file)
    settings = [file.with_name(f"{name}.json") for name in SETTINGS_FILES]
    return [file, *([merges] if merges else []), *settings]


def apply_settings(record: dict[str, Any], folder: Path) -> bytes | None:
    """Return the tokenizer.json with what the files beside it say, or None if they change nothing."""
    read_vocabulary(record)  # This refuses a damaged file before it is edited.
    settings = read_settings(folder)
    changes = [
        _add_tokens(record, settings),
        _set_prefix_space(record, settings),
        _name_roles(record, settings),
    ]
    return _to_json(record) if any(changes) else None


def merges_beside(file: Path) -> Path | None:
    """Return the path of the merge list that belongs to `file`, or None if it is not a vocabulary's name."""
    if file.name == "encoder.json":
        return file.with_name("vocab.bpe")
    if file.name.endswith("vocab.json"):
        return file.with_name(file.name.replace("vocab.json", "merges.txt"))
    return None


def join_vocab_and_merges(vocab: dict[str, Any], merges_file: Path) -> bytes:
    """Return the tokenizer.json that is equivalent to a vocabulary, its merges and the settings there."""
    settings = read_settings(merges_file.parent)
    kind = class_of(settings, default="GPT2")
    if kind not in (*GPT2_CLASSES, "Qwen2"):
        raise ValueError(
            f"a vocab.json for {settings['tokenizer_class']} is not supported without tokenizer.json"
        )
    if "Ġ" not in vocab or any(name.endswith("</w>") and len(name) == 5 for name in vocab):
        raise ValueError("a vocab.json that is not byte-level is not supported without tokenizer.json")
    if not merges_file.is_file():
        raise ValueError(f"a vocabulary needs its {merges_file.name} beside it")
    content = read_file(merges_file, "merge list")
    lines = (line.strip() for line in content.decode(text_encoding(content)).splitlines())
    merges = [line for line in lines if line and not line.startswith("#version")]
    record = byte_level_record(vocab, merges, "qwen2" if kind == "Qwen2" else "gpt2")
    if kind == "Qwen2":
        record["normalizer"] = {"type": "NFC"}
    _add_tokens(record, settings)
    record["added_tokens"] += _usual_specials(record)
    _set_prefix_space(record, settings)
    _name_roles(record, settings)
    return _to_json(record)


def _usual_specials(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the special tokens that transformers assumes if the settings do not name them."""
    vocab = record["model"]["vocab"]
    usual = {"<unk>", "<mask>"}.union(*ROLE_NAMES.values()) & vocab.keys()
    if {"<s>", "<mask>"} <= usual:
        usual.discard("<|endoftext|>")  # RoBERTa inherited this entry from GPT-2, and does not use it.
    usual -= {added["content"] for added in record["added_tokens"]}
    usual -= {merge.replace(" ", "") for merge in record["model"]["merges"]}
    return [added_token(name, vocab[name], special=True, lstrip=name == "<mask>") for name in sorted(usual)]


def read_settings(folder: Path) -> dict[str, Any]:
    """Return tokenizer_config.json, with what only the other files say filled in."""
    model, names, added, settings = (_read_json(folder / f"{name}.json") for name in SETTINGS_FILES)
    role_ids = {key: model[key] for role in ROLE_NAMES if (key := f"{role}_token_id") in model}
    listed = {
        token: {"content": text, "normalized": True} for text, token in added.items() if type(token) is int
    }
    return role_ids | names | {"added_tokens_decoder": listed} | settings


def class_of(settings: dict[str, Any], default: str) -> str:
    return str(settings.get("tokenizer_class") or default).removesuffix("Fast").removesuffix("Tokenizer")


def added_entries(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the flags and the "id" of each token that the settings name. The id may be None.

    A token that has a role, such as BOS, is special.
    """
    listed = typed_field(settings, "added_tokens_decoder", dict)
    entries: dict[str, dict[str, Any]] = {}
    for token in sorted(listed, key=int):
        entries[typed_field(listed[token], "content", str)] = {"id": int(token), **_flags_of(listed[token])}
    named = [settings.get(f"{role}_token") for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    for key in "additional_special_tokens", "extra_special_tokens":
        more = settings.get(key)
        named += more.values() if isinstance(more, dict) else more if isinstance(more, list) else []
    for token in named:
        if isinstance(text := _text_of(token), str) and text:
            entries.setdefault(text, {"id": None, **_flags_of(token)})["special"] = True
            entries[text]["named"] = True
    return entries


def role_texts(settings: dict[str, Any]) -> dict[str, str]:
    """Return the texts of BOS, EOS and padding, where the settings name them."""
    texts = {role: _text_of(settings.get(f"{role}_token")) for role in ROLE_NAMES}
    return {role: text for role, text in texts.items() if isinstance(text, str) and text}


def check_settings_add_nothing(settings: dict[str, Any], specials: Specials) -> None:
    """Raise ValueError if a folder's settings differ from a tokenizer whose file cannot take them."""
    ids = specials.ids
    wrong = [
        text for text, entry in added_entries(settings).items() if entry["id"] not in (None, ids.get(text))
    ]
    wrong += [
        text for role, text in role_texts(settings).items() if ids.get(text, -1) != getattr(specials, role)
    ]
    if wrong:
        raise ValueError(
            f"its settings give {wrong[0]!r:.60} another id or role than its vocabulary does, which only a "
            "tokenizer.json or a .model can follow"
        )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_json_object(read_file(path, "file")) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{path.name} is damaged: {error}") from None


def _text_of(token: Any) -> Any:
    """Settings give a token as its text, or as an object with flags."""
    return token.get("content") if isinstance(token, dict) else token


def _add_tokens(record: dict[str, Any], settings: dict[str, Any]) -> bool:
    """Add the tokens that only the settings list, and return whether anything changed."""
    entries = {entry["content"]: entry for entry in record.get("added_tokens") or []}
    before = copy.deepcopy(entries)
    for text, entry in added_entries(settings).items():
        entries.setdefault(text, added_token(text, 0, **_flags_of(entry)))
        if entry.get("named"):
            entries[text]["special"] = True
    record["added_tokens"] = list(entries.values())
    for token in read_vocabulary(record).added:
        if token.text not in before:
            entries[token.text]["id"] = token.id
    return entries != before


def _flags_of(token: Any) -> dict[str, bool]:
    return {flag: token[flag] for flag in FLAGS if isinstance(token, dict) and flag in token}


def _set_prefix_space(record: dict[str, Any], settings: dict[str, Any]) -> bool:
    """Apply `add_prefix_space` to a lone ByteLevel step, as transformers does. Return True on a change."""
    step, wanted = record.get("pre_tokenizer"), settings.get("add_prefix_space")
    if not isinstance(step, dict) or not isinstance(wanted, bool) or step.get("type") != "ByteLevel":
        return False
    before, step["add_prefix_space"] = step.get("add_prefix_space"), wanted
    return before != wanted


def _name_roles(record: dict[str, Any], settings: dict[str, Any]) -> bool:
    """Record the settings' BOS, EOS and padding where the file implies others. Return True if it does."""
    special_ids, roles = read_vocabulary(record).special_ids, {}
    found = find_roles(record, special_ids)
    for role in ROLE_NAMES:
        numbered = (name for name, token in special_ids.items() if token == settings.get(f"{role}_token_id"))
        name = role_texts(settings).get(role) or next(numbered, None)
        if name and special_ids[name] != found.get(role):
            roles[f"{role}_token"] = name
    if not roles:
        return False
    # Version 2.0 has a field for these. Version 1.0 allows a new field only inside the model.
    holder = record if record.get("version") == "2.0" else record["model"]
    holder[ROLES_FIELD] = (holder.get(ROLES_FIELD) or {}) | roles
    return True


def _to_json(record: dict[str, Any]) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode()
