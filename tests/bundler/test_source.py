import builtins
import random
import subprocess
import symtable
import sys

import pytest

from bese.bundler.packed import is_source_of, unpack_script
from bese.bundler.requirements import find_requirements
from bese.bundler.source import build_source, find_model_source
from bese.errors import InputError
from bese.gpt.launch import build_script

PACKAGE = {
    "gpt/command_line.py": '''"""Start here."""
from typing import TYPE_CHECKING

from bese.gpt.parts import Box, speed
from bese.tools import shout

if TYPE_CHECKING:
    from bese.tools import Heavy


def main(script, model_source, readable, extra: "Heavy | None" = None):
    from bese.gpt.parts.late import LATE

    print(getattr(Box(), 'us' + 'ed')(), shout(speed), LATE)
    exec(model_source, {})


if __name__ == "__main__":
    print("started alone")
''',
    "gpt/parts/__init__.py": "from bese.gpt.parts.box import Box, speed\n",
    "gpt/parts/late.py": "LATE = []\nUNREAD = LATE.append('appended')\n",
    "gpt/parts/box.py": """try:
    import triton.missing

    speed = "fast"
except ImportError:
    speed = "plain"


class Box:
    def used(self):
        return self.helper()  # This comment stays.

    def helper(self):
        return "box"

    def spare(self):
        import json

        return json.dumps("spare")
""",
    "tools.py": """import numba


def shout(text):
    return text.upper()


# This comment goes with its function.
def unused():
    return "unused"


Heavy = numba.njit


def Box():
    pass
""",
}


@pytest.fixture
def package(tmp_path):
    for name, text in PACKAGE.items():
        (tmp_path / "bese" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "bese" / name).write_text(text)
    return tmp_path / "bese"


def run_alone(source, folder):
    (folder / "alone.py").write_bytes(source)
    return subprocess.run([sys.executable, "-I", "-S", folder / "alone.py"], capture_output=True, text=True)


def test_the_trainers_files_go_in_whole_and_others_as_far_as_they_are_used(package, tmp_path):
    source = build_source("", package)
    assert run_alone(source, tmp_path).stdout == "box PLAIN ['appended']\n"
    assert b"This comment stays" in source and b"# Start here." in source
    for dropped in b"unused", b"numba", b"goes with its function", b"if TYPE_CHECKING":
        assert dropped not in source


def test_a_model_brings_what_it_uses(package, tmp_path):
    model = "from bese.tools import unused as u\nfrom bese.gpt.parts import Box\nprint(u(), Box().spare())\n"
    assert run_alone(build_source(model, package), tmp_path).stdout.endswith('unused "spare"\n')


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("import my_helpers", "my_helpers, which is not an installed library"),
        ("import sys\nsys.path += ['x']\ndef f():\n import mine", "mine, which is not an installed"),
        ("def f():\n import tests.support", "tests, which is not an installed"),
        ("import bpe_fast", "bpe_fast, which is not an installed"),
        ("from . import helpers", "from bese.x import y"),
        ("import bese.tools", "from bese.x import y"),
        ("from bese.tools import missing", "has no `missing`"),
        ("from bese.nowhere import thing", "no module bese.nowhere"),
        (
            "from bese.tools import Box",
            "`Box` means one thing in bese/tools.py and another in bese/gpt/parts/box.py",
        ),
    ],
)
def test_a_model_that_cannot_be_counted_is_refused(package, model, message):
    with pytest.raises(InputError, match=message):
        build_source(model, package)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("def shout(): pass", "`shout` means one thing in .*. Rename"),
        ("def print(): pass", "`print` means one thing in .*builtins"),
        ("from json import dumps as speed", "`speed` means one thing in"),
        ("from .box import Box", "late.py, line 1: .* Write it as"),
        ("from __future__ import annotations", "late.py, line 1: .* every file"),
        ("import my_helpers", "late.py: it imports my_helpers"),
    ],
)
def test_an_edit_that_one_file_cannot_hold_is_refused_by_its_place(package, edit, message):
    (package / "gpt/parts/late.py").write_text(f"{edit}\nLATE = 1\n")
    with pytest.raises(InputError, match=message):
        build_source("", package)


def test_any_installed_library_may_be_imported_and_becomes_a_requirement(package, tmp_path, monkeypatch):
    """FlashAttention 3 installs the module flash_attn_interface under another name."""
    metadata = tmp_path / "site/flash_attn_3-3.0.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: flash_attn_3\nVersion: 3.0.0\n")
    (metadata / "top_level.txt").write_text("flash_attn_interface\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    edit = "import flash_attn_interface\ntry:\n    import absent\nexcept ImportError:\n    pass\nLATE = 1\n"
    (package / "gpt/parts/late.py").write_text(edit)
    assert find_requirements(build_source("", package).decode(), "") == {"flash_attn_3": "3.0.0"}


def test_a_models_text_is_held_exactly(package):
    chance = random.Random(0)
    for _ in range(100):
        model = "pass\n# " + "".join(chance.choices(["'", '"', "\\", "\t", "\f", "é", "\n#"], k=12))
        assert find_model_source(build_source(model, package).decode()) == model


def test_the_trainer_fits_its_budget_and_agrees_with_its_source():
    assert len(build_script()) <= 60_000
    assert is_source_of(build_source(), build_script())
    assert find_requirements(unpack_script(build_script()), "") == {}


def test_the_packed_trainer_defines_every_name_that_it_reads():
    """This covers the paths that no test runs from the packed file, such as those for a GPU."""
    program = unpack_script(build_script())
    tables = [symtable.symtable(program, "train_gpt.py", "exec")]
    defined = {symbol.get_name() for symbol in tables[0].get_symbols() if symbol.is_local()}
    for table in tables:
        tables += table.get_children()
    read = {symbol.get_name() for table in tables for symbol in table.get_symbols() if symbol.is_global()}
    assert read - defined - set(vars(builtins)) == {"__file__"}
