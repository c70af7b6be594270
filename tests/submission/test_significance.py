import math

import pytest

from bese.submission.significance import p_value_of_win
from bese.t_test import t_upper_tail


@pytest.mark.parametrize(
    ("t", "degrees", "tail"),
    [
        (31.821, 1, 0.01),
        (6.965, 2, 0.01),
        (3.747, 4, 0.01),
        (1.812, 10, 0.05),
        (-2.042, 30, 0.975),
        (0, 1.5, 0.5),
    ],
)
def test_the_tail_equals_the_printed_tables(t, degrees, tail):
    assert t_upper_tail(t, degrees) == pytest.approx(tail, rel=1e-3)


def test_one_sample_against_a_figure():
    t = (7 - 2 - 1) * math.sqrt(3)
    assert p_value_of_win([1, 2, 3], [7], margin=1) == pytest.approx(0.5 - t / (2 * math.sqrt(2 + t * t)))


def test_two_samples_of_equal_spread_have_four_degrees_of_freedom():
    lead = 3.747 * math.sqrt(2 / 3)
    assert p_value_of_win([1, 2, 3], [1 + lead, 2 + lead, 3 + lead], margin=0) == pytest.approx(
        0.01, rel=1e-3
    )
