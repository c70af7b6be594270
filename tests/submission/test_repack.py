import pytest
from click.testing import CliRunner

from bese.bundler.packed import is_source_of
from bese.cli.main import cli


def repack(folder):
    return CliRunner().invoke(cli, ["record", "repack", str(folder)])


def test_each_edit_of_the_source_is_packed(tmp_path):
    for source in b"print(1)\n", b"print(2)\n":
        (tmp_path / "train_gpt_source.py").write_bytes(source)
        assert repack(tmp_path).exit_code == 0
        assert is_source_of(source, (tmp_path / "train_gpt.py").read_bytes())


@pytest.mark.parametrize("name", ["train_gpt.py", "run.json", "train_gpt_source.py"])
def test_nothing_of_the_users_is_replaced(tmp_path, name):
    (tmp_path / "train_gpt_source.py").write_text("print(1)\n")
    (tmp_path / name).write_text("my own (")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert repack(tmp_path).exit_code == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
