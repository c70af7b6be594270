import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Seeded, so that a failure repeats. No deadline: the first example may compile a kernel.
settings.register_profile("bese", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("bese")


@pytest.fixture(scope="session")
def test_data():
    """The folder of other people's corpora and tokenizers, which the repository may not hold."""
    if not os.environ.get("BESE_TEST_DATA"):
        pytest.skip("set BESE_TEST_DATA to the folder of reference corpora and tokenizers")
    return Path(os.environ["BESE_TEST_DATA"]).resolve()
