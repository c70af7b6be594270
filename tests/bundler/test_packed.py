import bz2
import random
import subprocess
import sys
from pathlib import Path

import pytest

from bese.bundler import packed
from bese.bundler.packed import is_packed, is_source_of, pack_script, unpack_script
from bese.errors import InputError

FROZEN = Path(__file__).parents[1] / "fixtures/packed_script"
SOURCE = b'''"""A program that reads its own functions, as Triton does."""
import inspect

def jit(function):
    return inspect.getsource(function)

@jit
def kernel(pointer, BLOCK: int):
    return pointer + BLOCK  # one block on

print(kernel, __name__)
'''


def wrap(compressed):
    return packed.BEFORE_PAYLOAD + packed._to_digits(compressed) + packed.AFTER_PAYLOAD


def test_the_packed_file_is_text_that_runs_and_shows_its_functions(tmp_path):
    script = pack_script(SOURCE)
    assert script.isascii() and not set(script) & set(b"\0\r\x1b")
    (tmp_path / "train_gpt.py").write_bytes(script)
    done = subprocess.run(
        [sys.executable, "-I", "train_gpt.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "@jit\ndef kernel(pointer, BLOCK: int):\n return pointer + BLOCK\n __main__\n"


def test_only_comments_and_layout_may_differ():
    script = pack_script(SOURCE)
    assert is_source_of(SOURCE.replace(b"one block on", b"another comment"), script)
    assert is_source_of(SOURCE.replace(b"\n", b"\r\n"), script.replace(b"\n", b"\r\n"))
    for edited in SOURCE.replace(b" + ", b" - "), SOURCE + b"print()\n", SOURCE.replace(b": int", b": str"):
        assert not is_source_of(edited, script)


def test_another_spelling_of_the_same_program_agrees():
    """Versions of Python put parentheses and quotes in different places."""
    assert is_source_of(b"a, b = 1, 'x'", wrap(bz2.compress(b'(a, b) = 1, "x"\n')))


def test_a_file_of_format_1_still_agrees_with_its_source():
    """Python 3.11, 3.12 and 3.14 all packed the source into these bytes."""
    assert is_source_of((FROZEN / "source.txt").read_bytes(), (FROZEN / "format1.txt").read_bytes())


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (b"import os\n" + pack_script(SOURCE), "lines that unpack it were changed"),
        (pack_script(SOURCE) + b"print()\n", "lines that unpack it were changed"),
        (pack_script(SOURCE).replace(b"'\nD=", b"';print();b'\nD="), "damaged"),
        (pack_script(SOURCE).replace(b"format 1", b"format 2"), "a newer bese"),
        (wrap(bz2.compress(b"pass\n") + bz2.compress(b"print()\n")), "damaged"),
        (wrap(bz2.compress(SOURCE)[:-40]), "damaged"),
        (wrap(bz2.compress(b"#" * 5_000_000)), "unpacks to 1,000,000 bytes or more"),
    ],
    ids=["line before", "line after", "line inside", "newer", "second stream", "cut short", "too large"],
)
def test_code_cannot_hide_in_a_packed_file(script, message):
    assert is_packed(script)
    with pytest.raises(InputError, match=message):
        unpack_script(script)


@pytest.mark.parametrize(
    "program", [b"(" * 5000, b"1" + b"+1" * 100_000, b"x" + b".y" * 100_000, b"\0", b"\xff"], ids=range(5)
)
def test_a_program_that_python_cannot_read_agrees_with_nothing(program):
    assert not is_source_of(SOURCE, wrap(bz2.compress(program)))
    with pytest.raises(InputError, match="not a Python program"):
        is_source_of(program, pack_script(SOURCE))


def test_a_mutated_file_gives_the_same_program_or_an_input_error():
    script, chance, refused = pack_script(SOURCE), random.Random(0), 0
    for _ in range(1000):
        start = chance.randrange(len(script))
        mutated = (
            script[:start] + chance.randbytes(chance.randrange(3)) + script[start + chance.randrange(3) :]
        )
        try:
            assert unpack_script(mutated) == unpack_script(script)
        except InputError:
            refused += 1
    assert refused > 800
