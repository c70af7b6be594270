"""Open the tokenizer for an export or a verification, with the right transform."""

import os
from pathlib import Path

from bese.arguments import check_type
from bese.errors import InputError, check_choice
from bese.legacy.tokenizer import as_recorded, transform_of
from bese.shards.manifest import Manifest
from bese.tokenizers import Tokenizer, load
from bese.tokenizers.transforms import TRANSFORMS

TokenizerLike = Tokenizer | str | os.PathLike


def open_tokenizer(given: TokenizerLike, transform: str | None) -> Tokenizer:
    check_type("tokenizer", given, TokenizerLike, "a Tokenizer or the path of its file")
    if not isinstance(given, Tokenizer):
        return load(given, transform=transform)
    if transform is not None:
        check_choice("transform", transform, TRANSFORMS)
    if transform not in (None, given.transform):
        raise InputError(
            f"the tokenizer's transform is {given.transform}. Give `transform` to bese.load instead."
        )
    return given


def open_copy(folder: Path, manifest: Manifest) -> Tokenizer:
    """Return the tokenizer that an export keeps."""
    return as_recorded(load(folder / manifest.tokenizer.file, transform=transform_of(manifest)), manifest)


def specials_strip_space(tokenizer: Tokenizer) -> bool:
    """Return True if a special token drops the white space beside it, as RoBERTa's <mask> does.

    Such a tokenizer is lossless only while special text stays text.
    """
    return any(token.special and (token.lstrip or token.rstrip) for token in tokenizer.model.added or ())
