import numpy as np
import pytest

from bese.t_test import paired_t_test


def test_students_sleep_data():
    """R's `t.test(extra ~ group, data = sleep, paired = TRUE)` prints these figures."""
    first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    test = paired_t_test(np.subtract(first, second).tolist())
    assert test.difference == pytest.approx(-1.58) and test.p_value == pytest.approx(0.002833, abs=1e-6)
    assert test.interval == pytest.approx((-2.4598858, -0.7001142))


@pytest.mark.parametrize(("pairs", "t"), [(2, 12.7062), (3, 4.3027), (5, 2.7764), (31, 2.0423)])
def test_the_interval_has_the_tables_width_and_ends_at_zero_when_p_is_five_percent(pairs, t):
    values = np.random.default_rng(pairs).normal(size=pairs)
    low, high = paired_t_test(values.tolist()).interval
    assert (high - low) / 2 == pytest.approx(t * values.std(ddof=1) / pairs**0.5, rel=1e-4)
    assert paired_t_test((values - low).tolist()).p_value == pytest.approx(0.05)


def test_no_spread_and_one_pair():
    assert paired_t_test([0.0, 0.0]) == (0, (0, 0), 1)
    assert paired_t_test([0.5]) == (0.5, None, None)
