import pytest

from tests.gpt.toy import train_tiny, write_dataset


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("toy") / "shards")


@pytest.fixture(scope="session")
def finished(data, tmp_path_factory):
    """A run with the tiny settings. Tests must not change its folder."""
    return train_tiny(tmp_path_factory.mktemp("finished"), **data)
