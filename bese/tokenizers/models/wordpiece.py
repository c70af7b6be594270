"""Our WordPiece has a byte-level BPE's vocabulary, but encodes by the longest match instead of by merging."""

from bese.alphabets import Alphabet
from bese.tokenizers.models.bpe import BpeModel
from bese.tokenizers.models.longest_match import LongestMatcher
from bese.tokenizers.specials import Encoded, Specials, with_bos
from bese.tokenizers.stages import ChainedIds
from bpe_fast import Batch, Model
from bpe_fast.chain import Chain
from bpe_fast.split import chain_split
from bpe_fast.threads import lazy

MAX_PIECE_BYTES = 128  # A failed match costs this much at most, so encoding stays linear.


class WordPieceModel(BpeModel):
    kind = "wordpiece"

    def __init__(self, alphabet: Alphabet, bpe: Model, specials: Specials, whole_characters: bool) -> None:
        super().__init__(alphabet, bpe, specials, whole_characters)
        if alphabet.name != "bytes" or self._longest > MAX_PIECE_BYTES:
            raise ValueError(
                f"WordPiece needs the bytes alphabet and tokens of at most {MAX_PIECE_BYTES} bytes"
            )
        if whole_characters or bpe.cross_words_after is not None:
            raise ValueError("only a BPE crosses words or keeps characters whole")

    def encode(self, batch: Batch, pieces: Batch, bos: int | None) -> Encoded:
        return with_bos(*self._matcher.encode(batch, pieces), bos)

    def chain_encoding(self, chain: Chain, batch: Batch) -> ChainedIds:
        return *self._matcher.chain(chain, batch, chain_split(chain, batch, self.split)), None

    @lazy
    def _matcher(self) -> LongestMatcher:
        return LongestMatcher(self.token_bytes(), 0, self.vocab_size)  # Every byte is a token.
