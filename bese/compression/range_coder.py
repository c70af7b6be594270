"""This range coder's decoder need not compute the encoder's logits to the last bit.

A range decoder needs exactly the encoder's probabilities, and torch's last bits vary with the processor, the
threads and the version. So both sides round the logits to a grid, and take the probabilities from a table.
They could still round apart at a boundary of the grid. The encoder therefore shifts the grid until no logit
is within TOLERANCE of a boundary, and codes the shift first. Any decoder whose logits are within TOLERANCE of
the encoder's then gets the same probabilities.

Compressed files depend on every constant here. A change needs a new format version.
"""

import numpy as np

from bese.gpt.quantize import entropy_coding

TOLERANCE = 1e-9  # This is in nats. Float64 logits differ between machines by about 1e-14.
GRID_STEP = 0.06453852113757118  # Rounding to ln(16/15) costs at most 0.0002 nats a token on average.
# IEEE 754 fixes these products on every machine, which is not true of `exp`.
PROBABILITIES = np.cumprod(np.full(320, 15 / 16))
SHIFTS = 16
SHIFT_PROBABILITIES = np.array([1.0, 2.0**-11] + [2.0**-20] * (SHIFTS - 2))


def grid_levels(logits: np.ndarray, shift: int) -> tuple[np.ndarray, float]:
    """Return the rounded logits, and the least distance in nats from a logit to a boundary."""
    steps = logits / GRID_STEP + shift / SHIFTS
    levels = np.rint(steps)
    return levels, GRID_STEP * (0.5 - np.abs(steps - levels).max())


def relative_probabilities(levels: np.ndarray) -> np.ndarray:
    below_best = levels.max(axis=1, keepdims=True) - levels
    return PROBABILITIES[np.minimum(below_best, len(PROBABILITIES) - 1).astype(np.intp)]


class TolerantCoder:
    """In both directions, `code` takes logits (rows, vocabulary) and an array with an id for each row."""

    def __init__(self) -> None:
        self.stream = entropy_coding()
        self.shifts = self.stream.model.Categorical(SHIFT_PROBABILITIES, perfect=False)
        self.tokens = self.stream.model.Categorical(perfect=False)


class TolerantEncoder(TolerantCoder):
    def __init__(self) -> None:
        super().__init__()
        self.coder = self.stream.queue.RangeEncoder()

    def code(self, logits: np.ndarray, ids: np.ndarray) -> None:
        """Write `ids`, or raise FloatingPointError if the logits are not finite."""
        for shift in range(SHIFTS):
            levels, margin = grid_levels(logits, shift)
            if margin > TOLERANCE:
                self.coder.encode(shift, self.shifts)
                self.coder.encode(ids.astype(np.int32), self.tokens, relative_probabilities(levels))
                return
        raise FloatingPointError

    def words(self) -> np.ndarray:
        return self.coder.get_compressed()


class TolerantDecoder(TolerantCoder):
    def __init__(self, words: np.ndarray) -> None:
        super().__init__()
        self.coder = self.stream.queue.RangeDecoder(words)

    def code(self, logits: np.ndarray, ids: np.ndarray) -> None:
        """Fill `ids` with what is read, or raise FloatingPointError if the logits are not finite."""
        levels, margin = grid_levels(logits, self.coder.decode(self.shifts))
        if np.isnan(margin):
            raise FloatingPointError
        ids[:] = self.coder.decode(self.tokens, relative_probabilities(levels))
