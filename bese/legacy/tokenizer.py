"""Open the copies of foreign tokenizers that exports and runs of bese 0.1 and 0.2 keep.

Those copies are the foreign file as it came. What the content cannot say is in the copy's name, as in
`tokenizer.split-cl100k.tiktoken`, or follows from the files beside it.

bese 0.1 also gave some foreign files other special ids than their own libraries do: the `legacy_ids`. With
them, r50k and p50k have our four control tokens. A tokenizer.json has the ids that are written in its list of
added tokens, and its BOS is found by name alone.
"""

import contextlib
import hashlib
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bese.formats.byte_table import load_byte_table
from bese.tokenizers.base import Tokenizer
from bese.tokenizers.parsing import parse_tokenizer
from bese.tokenizers.published.library import LibraryModel

if TYPE_CHECKING:
    from bese.shards.manifest import Manifest


def options_in_name(name: str) -> dict[str, Any]:
    """Return the arguments of `parse_tokenizer` that the name of a copy stands for."""
    if found := re.search(r"\.split-(\w+)\.tiktoken$", name):
        return {"split": found[1], "legacy_ids": True}
    return {"transform": "none"} if name.endswith(".transform-none.model") else {}


def parse_to_match_byte_table(content: bytes, file: Path) -> Tokenizer | None:
    """Return the tokenizer whose ids match the byte table beside it, or None if there is no such table."""
    table_file = file.with_name("byte_table.npz")
    if file.name != "tokenizer.json" or not table_file.is_file():
        return None
    for legacy_ids in False, True:
        with contextlib.suppress(ValueError):
            tokenizer = parse_tokenizer(content, legacy_ids=legacy_ids)
            if tokenizer.model.added is None or isinstance(tokenizer.model, LibraryModel):
                return tokenizer
            if np.array_equal(tokenizer.byte_table().base_bytes, load_byte_table(table_file).base_bytes):
                return tokenizer
    return None


def transform_of(manifest: "Manifest") -> str | None:
    """Return the `transform` to load an export's copy with. An export with no sidecars applied no CaseOps."""
    has_sidecars = manifest.layout and manifest.layout.sidecars
    return "none" if manifest.tokenizer.file.endswith(".model") and not has_sidecars else None


def as_recorded(tokenizer: Tokenizer, manifest: "Manifest") -> Tokenizer:
    """Return the tokenizer with the ids and the copy that an export gave it. Leave any other unchanged."""
    content, entry = tokenizer.foreign_file, manifest.tokenizer
    if content is None or hashlib.sha256(content).hexdigest() != entry.sha256:
        return tokenizer
    recorded = entry.bos_id, entry.vocab_size
    is_as_today = not tokenizer.foreign_options and entry.file == f"tokenizer{tokenizer.file_suffix}"
    if "settings" in tokenizer.foreign_options or (
        is_as_today and recorded == (tokenizer.bos_id, tokenizer.vocab_size)
    ):
        return tokenizer
    options: dict[str, Any] = {"transform": transform_of(manifest)} | options_in_name(entry.file)
    for legacy_ids in False, True:
        with contextlib.suppress(ValueError):
            options["legacy_ids"] = legacy_ids
            old = parse_tokenizer(content, **options)
            same_stages = (old.split, old.transform) == (tokenizer.split, tokenizer.transform)
            if same_stages and recorded == (old.bos_id, old.vocab_size):
                old.file_content, old.file_suffix = content, entry.file.removeprefix("tokenizer")
                return old
    return tokenizer
