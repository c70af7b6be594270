"""This module builds a SentencePiece model's stages: any case transform, its normalizer, and its pieces."""

from collections.abc import Sequence

from bese.tokenizers.base import Tokenizer
from bese.tokenizers.sentence_piece.model import SentencePieceModel
from bese.tokenizers.sentence_piece.normalizer import Denormalizer, Normalizer
from bese.tokenizers.sentence_piece.vocabulary import USER_DEFINED, PieceVocabulary
from bese.tokenizers.transforms import TRANSFORMS


def parse_sentence_piece(
    content: bytes, transform: str, special_texts: Sequence[str], exact: bool
) -> Tokenizer:
    """Return the tokenizer of a serialized model, or raise ValueError with the cause."""
    return build_tokenizer(PieceVocabulary(content), transform, special_texts, exact)


def default_transform(vocabulary: PieceVocabulary) -> str:
    """Return the transform whose markers the model reserves, or "none"."""
    reserved = [name for name in TRANSFORMS if name != "none" and _reserves_markers(vocabulary, name)]
    return reserved[-1] if reserved else "none"


def build_tokenizer(
    vocabulary: PieceVocabulary, transform: str, special_texts: Sequence[str] = (), exact: bool = False
) -> Tokenizer:
    """Return the tokenizer, or raise ValueError with the cause.

    An `exact` model is one of ours that normalizes nothing, and so keeps even U+2581 and bad UTF-8.
    """
    model, proto = SentencePieceModel(vocabulary, special_texts, exact), vocabulary.proto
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
    if proto.denormalizer_spec.precompiled_charsmap:
        stages.insert(0, Denormalizer(proto.denormalizer_spec, [], space_as_suffix=False))
    return Tokenizer(model, [*TRANSFORMS[transform], *stages])


def _reserves_markers(vocabulary: PieceVocabulary, transform: str) -> bool:
    symbols = set(vocabulary.names_of(USER_DEFINED).values())
    return all(symbols.issuperset(stage.markers) for stage in TRANSFORMS[transform])
