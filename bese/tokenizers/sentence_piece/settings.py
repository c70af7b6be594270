"""In a model folder, the files beside a .model add tokens to it and name its BOS and EOS.

They are read as transformers reads them. Each of its classes has rules of its own, so only those that keep
the model's ids are accepted.
"""

from typing import Any, NamedTuple

from bese.formats.files import typed_field
from bese.tokenizers.added_tokens import AddedToken
from bese.tokenizers.published.model_folder import added_entries, class_of, role_texts
from bese.tokenizers.published.vocabulary import FLAGS
from bese.tokenizers.sentence_piece.vocabulary import CONTROL, UNKNOWN, PieceVocabulary
from bese.tokenizers.specials import MAX_SPECIAL_BYTES
from bpe_fast.model import MAX_TOKENS

CLASSES = ("Llama", "Gemma", "T5", "SentencePieceBackend")
SETTING_NAMES = ("tokenizer_class", "add_prefix_space", "legacy", "extra_ids", "added_tokens_decoder")
T5_EXTRA_IDS = 100  # unless the settings give another number


class FolderSettings(NamedTuple):
    added: list[AddedToken]
    roles: dict[str, int]  # the ids of "bos", "eos" and "pad", where they are named
    prefixes_once: bool  # If False, the text after each added token gets a dummy space of its own.


def read_settings(vocabulary: PieceVocabulary, settings: dict[str, Any]) -> FolderSettings | None:
    """Return what the settings change, or None. It may change the model's normalizer. Raise ValueError."""
    kind, spec = class_of(settings, default="Llama"), vocabulary.proto.normalizer_spec
    if kind not in CLASSES:
        raise ValueError(
            f"{settings['tokenizer_class']} has rules of its own, which only a tokenizer.json can state. The "
            ".model file alone gives SentencePiece's ids"
        )
    drops_prefix = settings.get("add_prefix_space") is False and spec.add_dummy_prefix
    if drops_prefix:
        spec.add_dummy_prefix = False
    entries = added_entries(settings)
    extra_ids = settings.get("extra_ids", T5_EXTRA_IDS) if kind == "T5" else 0
    if type(extra_ids) is not int or extra_ids > MAX_TOKENS:
        raise ValueError(f"extra_ids must be a whole number up to {MAX_TOKENS:,}")
    for place, number in enumerate(reversed(range(extra_ids)), len(vocabulary.names)):
        entry = entries.setdefault(f"<extra_id_{number}>", {"id": None, "special": True})
        entry["id"] = place if entry["id"] is None else entry["id"]

    ids = {name: token for token, name in enumerate(vocabulary.names)}
    controls = {name: token for token, name in vocabulary.names_of(CONTROL, UNKNOWN).items()}
    next_id = max(len(ids), *(entry["id"] + 1 for entry in entries.values() if entry["id"] is not None), 0)
    added = {name: AddedToken(name, token, special=True) for name, token in controls.items()}
    for text, entry in entries.items():
        token = ids.get(text, entry["id"])
        if token is None:
            token, next_id = next_id, next_id + 1
        is_free = len(ids) <= token < MAX_TOKENS and 0 < len(text.encode()) <= MAX_SPECIAL_BYTES
        if entry["id"] not in (None, token) or not (text in ids or is_free):
            raise ValueError(f"its settings give {text!r:.60} the id {entry['id']}, which the model does not")
        flags = {flag: typed_field(entry, flag, bool) for flag in FLAGS if flag in entry}
        added[text] = AddedToken(text, token, **flags | ({"special": True} if text in controls else {}))
    if len({token.id for token in added.values()}) < len(added):
        raise ValueError("its settings give two tokens the same id")

    roles = {role: added[text].id for role, text in role_texts(settings).items()}
    prefixes_once = settings.get("legacy") is False and spec.add_dummy_prefix
    is_usual = all(token == getattr(vocabulary.library, f"{role}_id")() for role, token in roles.items())
    if is_usual and len(added) == len(controls) and not (prefixes_once or drops_prefix):
        return None
    tokens = [token._replace(normalized=prefixes_once) for token in added.values()]
    if prefixes_once:  # An added token that starts the text takes the dummy space with it.
        tokens[:0] = [token._replace(text=f" {token.text}", at_start=True) for token in tokens]
    return FolderSettings(tokens, roles, prefixes_once)
