"""No command passes a control character in a file's name on to the terminal, or drops part of the name."""

import re
import shutil
from pathlib import Path

import pytest

FROZEN = Path(__file__).parents[1] / "fixtures"
NAME, SHOWN = "odd\x1b[31m\x07\n\x9b\u202ename", r"odd\x1b[31m\x07\n\x9b\u202ename"
COMMANDS = [
    "train {}/corpus -o {}/t.json --vocab-size 300",
    "train {}/gone -o {}/t.json",
    "train {}/corpus -o {}/corpus",
    "export {}/corpus --tokenizer {}/export/tokenizer.json -o {}/out",
    "verify {}/export --corpus {}/corpus",
    "inspect {}/gone",
    "inspect {} {}",
    "convert {}/export/tokenizer.json --to lut -o {}/table.npz",
    "compare {}/export/tokenizer.json --corpus {}/corpus",
    "sweep {}/corpus --vocab-sizes 270 -o {}/sweep",
    "encode {}/corpus text",
    "decode {}/gone 1",
    "plot {}/run",
    "evaluate {}/run --data {}/gone",
    "sample {}/gone",
    "compress {}/compressed/run {}/corpus/README.txt -o {}/packed",
    "decompress {}/compressed/run {}/compressed/corpus.besz -o {}/restored",
    "record check {}/gone",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names") / NAME
    for name, source in {"export": "export", "compressed": "compressed", "run": "gpt/int8"}.items():
        shutil.copytree(FROZEN / source, folder / name)
    (folder / "corpus").mkdir()
    shutil.copy(FROZEN / "corpus.jsonl", folder / "corpus")
    (folder / "corpus/README.txt").write_text("The nation.")
    return folder


@pytest.mark.parametrize("line", COMMANDS)
def test_a_name_is_shown_escaped(command, folder, line):
    _, out, err = command(*(word.replace("{}", str(folder)) for word in line.split()))
    assert all(character.isprintable() for character in (out + err).replace("\n", ""))
    assert {text[: len(SHOWN)] for text in re.findall("odd.*", out + err)} == {SHOWN}
