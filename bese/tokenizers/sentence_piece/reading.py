"""A SentencePiece model as stages: perhaps a case transform, then its normalizer, then its pieces."""

from collections.abc import Sequence

from bese.tokenizers.base import Tokenizer
from bese.tokenizers.sentence_piece.model import SentencePieceModel
from bese.tokenizers.sentence_piece.normalizer import Denormalizer, Normalizer
from bese.tokenizers.sentence_piece.vocabulary import USER_DEFINED, Vocabulary
from bese.tokenizers.transforms import TRANSFORMS


def parse_sentence_piece(
    content: bytes, transform: str | None = None, special_texts: Sequence[str] = (), exact: bool = False
) -> Tokenizer:
    """Raise ValueError with the cause. By default the transform is the one whose markers the model reserves.

    An `exact` model is one of ours that normalizes nothing, and so keeps even U+2581 and bad UTF-8.
    """
    vocabulary = Vocabulary(content)
    model, proto = SentencePieceModel(vocabulary, special_texts, exact), vocabulary.proto
    symbols = vocabulary.names_of(USER_DEFINED)
    reserved = [
        name
        for name, stages in TRANSFORMS.items()
        if all(set(stage.markers) <= set(symbols.values()) for stage in stages)
    ]
    transform = transform or reserved[-1]
    if exact:
        spec = proto.normalizer_spec
        normalizes = spec.precompiled_charsmap or spec.add_dummy_prefix or spec.remove_extra_whitespaces
        if model.loss or normalizes or any(len(symbol) > 1 for symbol in symbols.values()):
            raise ValueError("it claims to be exact, but its model normalizes text or lacks byte pieces")
        return Tokenizer(model, TRANSFORMS[transform])
    if transform not in reserved:
        raise ValueError(f"it does not reserve the markers of the {transform} transform")
    texts = [name.encode() for name in symbols.values()]
    stages = [Normalizer(proto.normalizer_spec, texts, proto.trainer_spec.treat_whitespace_as_suffix)]
    if proto.denormalizer_spec.precompiled_charsmap:
        stages.insert(0, Denormalizer(proto.denormalizer_spec, [], space_as_suffix=False))
    return Tokenizer(model, [*TRANSFORMS[transform], *stages])
