"""WordPiece over bytes: a BPE's vocabulary layout, encoded by the longest match instead of by merging."""

import functools

from bese.alphabets import Alphabet
from bese.tokenizers.bpe import BpeTokenizer
from bese.tokenizers.longest_match import LongestMatcher
from bese.tokenizers.specials import Encoded, Specials, with_bos
from bpe_fast import Batch, Model

MAX_PIECE_BYTES = 128  # a failed match costs this much at most, so encoding stays linear


class WordPieceTokenizer(BpeTokenizer):
    kind = "wordpiece"

    def __init__(self, alphabet: Alphabet, model: Model, specials: Specials) -> None:
        super().__init__(alphabet, model, specials)
        if alphabet.name != "bytes" or self._longest > MAX_PIECE_BYTES:
            raise ValueError(
                f"WordPiece needs the bytes alphabet and tokens of at most {MAX_PIECE_BYTES} bytes"
            )

    def _encode(self, batch: Batch, bos: int | None) -> Encoded:
        return with_bos(*self._matcher.encode(batch), bos)

    @functools.cached_property
    def _matcher(self) -> LongestMatcher:
        return LongestMatcher(self.token_bytes(), self.split, 0, self.vocab_size)  # every byte is a token
