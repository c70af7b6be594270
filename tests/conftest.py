import logging
import os
import re
import warnings
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import bese
from bese import progress
from bese.cli.main import cli
from tests.support import prose, read_jsonl

# Seeded, so that a failure repeats. No deadline: the first example may compile a kernel.
settings.register_profile("bese", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("bese")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With BESE_TEST_ALL, only a missing GPU or a failed download may skip a test."""
    report = yield
    if (
        report.skipped
        and os.environ.get("BESE_TEST_ALL")
        and not re.search("GPU|download", str(report.longrepr))
    ):
        report.outcome, report.longrepr = "failed", f"this test must not skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def test_data():
    """The folder of other people's corpora and tokenizers, which the repository may not hold."""
    if not os.environ.get("BESE_TEST_DATA"):
        pytest.skip("set BESE_TEST_DATA to the folder of reference corpora and tokenizers")
    return Path(os.environ["BESE_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def fineweb(test_data):
    return test_data / "corpora/fineweb200.jsonl"


@pytest.fixture(scope="session")
def web(test_data):
    return read_jsonl(test_data / "corpora/web.jsonl.zst")


@pytest.fixture(scope="session")
def multilingual(test_data):
    return read_jsonl(test_data / "corpora/multilingual.jsonl.zst")


@pytest.fixture(scope="session")
def documents():
    return prose(40)


@pytest.fixture(scope="session")
def tokenizer():
    """A small lossless BPE that has seen none of `documents`."""
    return bese.train(prose(40, seed=1), 320)


@pytest.fixture
def command(capfdbinary):
    """Runs `bese` in this process. Returns its status, stdout and stderr."""

    def run(*arguments):
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stop:
            cli([str(argument) for argument in arguments], prog_name="bese")
        out, err = capfdbinary.readouterr()
        return stop.value.code, out.decode(errors="surrogateescape"), err.decode()

    yield run
    progress.display = None
    for package in "bese", "bpe_fast":
        logging.getLogger(package).handlers.clear()
