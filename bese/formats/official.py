"""These are the sizes of the challenge's validation sets, by which an honest score is divided.

The figures come from accepted records in openai/parameter-golf, and were not measured on the text. A log
that prints eight decimals implies `val_loss * tokens / ln 2 / val_bpb` bytes. The token counts are those of
the logs, which leave out the last partial window.
"""

from dataclasses import dataclass

# Other tokenizers and window lengths move an honest count by less than 0.04%.
OFFICIAL_TOLERANCE = 0.001
OFFICIAL_DOCUMENTS = 50_000


@dataclass(frozen=True)
class ValidationSet:
    name: str
    tokens: int
    bytes: int
    source: str  # the record whose log gives the figures

    def has_bytes(self, counted: float) -> bool:
        """Return True if a byte count is this set's, as nearly as honest counts agree."""
        return abs(counted / self.bytes - 1) <= OFFICIAL_TOLERANCE

    def has_tokens(self, counted: int) -> bool:
        """Return True if a token count is this set's under the same tokenizer."""
        return abs(counted / self.tokens - 1) <= OFFICIAL_TOLERANCE


# Its bytes serve for every tokenizer. Its tokens are those of the baseline's 1,024 ids.
OFFICIAL_SET = ValidationSet("the official validation set", 62_021_632, 151_080_363, "LongContextSeq2048")
# The first records used this set. Their scores are honest, but cannot be compared with later ones.
OLDER_SET = ValidationSet("the challenge's older validation set", 63_779_840, 155_769_746, "NaiveBaseline")
