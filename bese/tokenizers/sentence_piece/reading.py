"""This module builds a SentencePiece model's stages: any case transform, its normalizer, and its pieces."""

from collections.abc import Sequence
from typing import Any

from bese.tokenizers.base import Tokenizer
from bese.tokenizers.sentence_piece.model import SentencePieceModel
from bese.tokenizers.sentence_piece.normalizer import Denormalizer, Normalizer
from bese.tokenizers.sentence_piece.settings import SETTING_NAMES, FolderSettings, read_settings
from bese.tokenizers.sentence_piece.vocabulary import USER_DEFINED, PieceVocabulary
from bese.tokenizers.transforms import TRANSFORMS


def parse_model_file(content: bytes, transform: str | None, settings: dict[str, Any] | None) -> Tokenizer:
    """Return the tokenizer of a .model, with the settings of its folder. Raise ValueError with the cause."""
    vocabulary = PieceVocabulary(content)
    default = "caseops" if _reserves_markers(vocabulary, "caseops") else "none"
    folder = read_settings(vocabulary, settings) if settings else None
    tokenizer = build_tokenizer(vocabulary, transform or default, folder=folder)
    tokenizer.file_suffix = ".model"
    if tokenizer.transform != default:
        tokenizer.foreign_options["transform"] = tokenizer.transform
    if folder and settings:
        # The settings may hold paths on their author's machine, so only those that we read are kept.
        keys = [
            key for key in sorted(settings) if key in SETTING_NAMES or key.endswith(("_token", "_tokens"))
        ]
        tokenizer.foreign_options["settings"] = {key: settings[key] for key in keys}
    return tokenizer


def build_tokenizer(
    vocabulary: PieceVocabulary,
    transform: str,
    special_texts: Sequence[str] = (),
    exact: bool = False,
    folder: FolderSettings | None = None,
) -> Tokenizer:
    """Return the tokenizer, or raise ValueError with the cause.

    An `exact` model is one of ours that normalizes nothing, and so keeps even U+2581 and bad UTF-8.
    """
    model, proto = SentencePieceModel(vocabulary, special_texts, exact, folder), vocabulary.proto
    symbols = vocabulary.names_of(USER_DEFINED)
    if exact:
        spec = proto.normalizer_spec
        normalizes = spec.precompiled_charsmap or spec.add_dummy_prefix or spec.remove_extra_whitespaces
        if model.loss or normalizes or any(len(symbol) > 1 for symbol in symbols.values()):
            raise ValueError("it claims to be exact, but its model normalizes text or lacks byte pieces")
        return Tokenizer(model, TRANSFORMS[transform])
    if not _reserves_markers(vocabulary, transform):
        raise ValueError(f"it does not reserve the markers of the {transform} transform")
    texts = [name.encode() for name in symbols.values()]
    stages = [Normalizer(proto.normalizer_spec, texts, proto.trainer_spec.treat_whitespace_as_suffix)]
    if folder and transform != "none":
        raise ValueError(f"the {transform} transform takes the .model file alone, not its folder's settings")
    stages[0].normalizes = bool(folder and folder.prefixes_once)
    if proto.denormalizer_spec.precompiled_charsmap:
        stages.insert(0, Denormalizer(proto.denormalizer_spec, [], space_as_suffix=False))
    return Tokenizer(model, [*TRANSFORMS[transform], *stages])


def _reserves_markers(vocabulary: PieceVocabulary, transform: str) -> bool:
    symbols = set(vocabulary.names_of(USER_DEFINED).values())
    return all(symbols.issuperset(stage.markers) for stage in TRANSFORMS[transform])
