import base64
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
    return packed.HEAD + base64.b85encode(compressed) + packed.TAIL


PROBES = {
    "keywords": "def schedule(warmup=1, decay=2): print(warmup, decay)\nschedule(**{'de' + 'cay': 5})",
    "names": "def a_b(width): return locals()\nprint(globals()['a' + '_b'](1), a_b.__name__, eval('a_b(2)'))",
    "annotations": "def f(x: int) -> 'str': pass\nprint(f.__annotations__)",
    "docstrings that are read": "'Usage.'\ndef f():\n    'Of f.'\nprint(__doc__, f.__doc__)",
    "docs": "'''é\n'''\nfrom __future__ import annotations\ndef é(): ('é'  # c\n 'x'); return 1\nprint(é())",
    "text like a comment": "x = 1; print(f'{x=:#x} # a', '''\n  # b \n\f\u2028''')  # c",
    "line numbers": "# one\n'''two\nthree'''\nimport sys\nprint(sys._getframe().f_lineno, __name__)",
    "source": "import inspect\n\f\nclass A:\n    def f(s): pass\nprint(*map(inspect.getsource, (A, A.f)))",
    "as Windows saves it": "\ufeffprint('''a\r\nb''')  # c\r\n",
}


def run_script(content, folder):
    (folder / "train_gpt.py").write_bytes(content)
    command = [sys.executable, "-I", "-S", "train_gpt.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout


@pytest.mark.parametrize("probe", PROBES)
def test_the_packed_file_does_what_its_source_does(tmp_path, probe):
    source = PROBES[probe].encode()
    script = pack_script(source)
    assert script.replace(b"\n", b"").decode("ascii").isprintable() and is_source_of(source, script)
    assert run_script(script, tmp_path) == run_script(source, tmp_path) != b""


def test_a_docstring_that_the_program_reads_is_compared():
    assert not is_source_of(b"'One.'\nprint(__doc__)", pack_script(b"'Two.'\nprint(__doc__)"))


def test_only_comments_and_layout_may_differ():
    script = pack_script(SOURCE)
    assert is_source_of(SOURCE.replace(b"one block on", b"another comment"), script)
    assert is_source_of(SOURCE.replace(b"\n", b"\r\n"), script.replace(b"\n", b"\r\n"))
    for edited in SOURCE.replace(b" + ", b" - "), SOURCE + b"print()\n", SOURCE.replace(b": int", b": str"):
        assert not is_source_of(edited, script)


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_format_still_runs_and_unpacks(tmp_path, version):
    source, script = (FROZEN / "source.txt").read_bytes(), (FROZEN / f"format{version}.txt").read_bytes()
    printed = run_script(source, tmp_path)
    assert run_script(script, tmp_path) == run_script(unpack_script(script).encode(), tmp_path) == printed
    assert is_source_of(source, script) == (version == 2)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (b"import os\n" + pack_script(SOURCE), "lines that unpack it were changed"),
        (pack_script(SOURCE) + b"print()\n", "lines that unpack it were changed"),
        (pack_script(SOURCE).replace(b"')).decode", b"'+str(print())+'')).decode"), "damaged"),
        (pack_script(SOURCE).replace(b"format 2", b"format 3"), "a newer bese"),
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
    "program",
    [b"(" * 5000, b"1" + b"+1" * 100_000, b"x" + b".y" * 100_000, b"\0", b"\xff", b"# coding: utf-7\n"],
    ids=range(6),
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
