import numpy as np
import pytest

from bese.compression.range_coder import GRID_STEP, TOLERANCE, TolerantDecoder, TolerantEncoder


def test_logits_on_the_grids_boundaries_decode_under_any_error_within_the_tolerance():
    random = np.random.default_rng(0)
    logits = random.normal(0, 3, (200, 2, 50))
    logits[:, :, :25] = (np.floor(logits[:, :, :25] / GRID_STEP) + 0.5) * GRID_STEP
    logits[::2, 0, 0] -= GRID_STEP / 16  # This one is on a boundary of the first shifted grid.
    ids, encoder = random.integers(50, size=(200, 2)), TolerantEncoder()
    for step_logits, step_ids in zip(logits, ids, strict=True):
        encoder.code(step_logits, step_ids)
    decoded, decoder = np.zeros_like(ids), TolerantDecoder(encoder.words())
    noisy = logits + 0.99 * TOLERANCE * random.choice([-1, 1], logits.shape)
    for step_logits, step_ids in zip(noisy, decoded, strict=True):
        decoder.code(step_logits, step_ids)
    assert np.array_equal(decoded, ids)


@pytest.mark.parametrize("spread", [0.5, 4, 12])
def test_the_grid_costs_almost_nothing(spread):
    random = np.random.default_rng(1)
    logits = random.normal(0, spread, (8000, 300))
    ids, encoder = (logits + random.gumbel(size=logits.shape)).argmax(1), TolerantEncoder()
    for at in range(0, len(ids), 8):
        encoder.code(logits[at : at + 8], ids[at : at + 8])
    nats = (np.log(np.exp(logits).sum(1)) - logits[np.arange(len(ids)), ids]).sum()
    assert 32 * len(encoder.words()) == pytest.approx(nats / np.log(2), rel=0.002, abs=64)


def test_logits_that_are_not_numbers_are_refused():
    for coder in TolerantEncoder(), TolerantDecoder(np.zeros(2, np.uint32)):
        with pytest.raises(FloatingPointError):
            coder.code(np.array([[0, np.nan]]), np.zeros(1, np.int64))
