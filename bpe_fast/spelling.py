"""A `Spelling` says how bytes become the symbols that merges start from."""

from dataclasses import dataclass

import numpy as np

from bpe_fast.batch import Batch
from bpe_fast.threads import lazy

LONGEST_CODE = 3
MAX_BASE_SIZE = 1024
CODE_ROW = LONGEST_CODE + 1  # a row of `Spelling.table` holds a code's symbols, then its length


@dataclass(frozen=True)
class Spelling:
    """Byte `b` is written as the symbols `codes[b]`. Symbols are below `size`; merged tokens follow.

    For arrays that already hold symbols, use `Spelling.identity(size)`.
    """

    codes: tuple[tuple[int, ...], ...]
    size: int

    def __post_init__(self) -> None:
        if not 1 <= len(self.codes) <= 256 or self.size > MAX_BASE_SIZE:
            raise ValueError(f"a spelling has 1 to 256 codes and at most {MAX_BASE_SIZE} symbols")
        for byte, code in enumerate(self.codes):
            if not 1 <= len(code) <= LONGEST_CODE or not all(0 <= symbol < self.size for symbol in code):
                raise ValueError(f"byte {byte} needs 1 to {LONGEST_CODE} symbols below {self.size}: {code}")

    @classmethod
    def identity(cls, size: int = 256) -> "Spelling":
        return cls(tuple((byte,) for byte in range(size)), size)

    def spell(self, text: bytes) -> list[int]:
        return [symbol for byte in text for symbol in self.codes[byte]]

    def check(self, batch: Batch) -> None:
        """Raise ValueError if a byte has no code. Kernels check no bounds, so call this before them."""
        if len(self.codes) < 256:
            highest = batch.data[: batch.size].max(initial=0)
            if highest >= len(self.codes):
                raise ValueError(f"{highest} is outside this alphabet of {len(self.codes)}")

    @lazy
    def longest(self) -> int:
        return max(map(len, self.codes))

    @lazy
    def table(self) -> np.ndarray:
        """Return the codes for kernels, as a flat uint16 array with a CODE_ROW for each byte."""
        rows = [[*code, *[0] * (LONGEST_CODE - len(code)), len(code)] for code in self.codes]
        return np.array(rows, np.uint16).ravel()
