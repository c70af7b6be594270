import builtins
import random
import subprocess
import symtable
import sys

import pytest

from bese.bundler.packed import is_source_of, unpack_script
from bese.bundler.source import build_source, find_libraries, find_model_source
from bese.errors import InputError
from bese.gpt.script import build_script

PACKAGE = {
    "gpt/command_line.py": '''"""Start here."""
from typing import TYPE_CHECKING

from bese.gpt.parts import Box, speed
from bese.tools import unused

if TYPE_CHECKING:
    from bese.tools import Heavy


def main(script, model_source, readable, extra: "Heavy | None" = None):
    from bese.gpt.parts.late import LATE

    print(Box().used(), speed, LATE)
    exec(model_source, {})
''',
    "gpt/parts/__init__.py": "from bese.gpt.parts.box import Box, speed\n",
    "gpt/parts/late.py": "LATE = []\nLATE.append('appended')\n",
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

    # This comment goes with its method.
    def spare(self):
        import json

        return json.dumps("spare")
""",
    "tools.py": "import numba\n\nHeavy = numba.njit\n\ndef unused(): return 'unused'\n\ndef Box(): pass\n",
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


def test_only_what_the_entry_point_reaches_is_kept(package, tmp_path):
    source = build_source("", package)
    assert run_alone(source, tmp_path).stdout == "box plain ['appended']\n"
    assert b"This comment stays" in source and b"# Start here." in source
    for dropped in b"unused", b"numba", b"spare", b"goes with its method", b"TYPE_CHECKING":
        assert dropped not in source


def test_a_model_brings_what_it_uses(package, tmp_path):
    model = "from bese.tools import unused as u\nfrom bese.gpt.parts import Box\nprint(u(), Box().spare())\n"
    assert run_alone(build_source(model, package), tmp_path).stdout.endswith('unused "spare"\n')


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("import my_helpers", "my_helpers is not an installed library"),
        ("from . import helpers", "from bese.x import y"),
        ("import bese.tools", "from bese.x import y"),
        ("from bese.tools import missing", "defines no `missing`"),
        ("from bese.nowhere import thing", "no module bese.nowhere"),
        ("from bese.tools import Heavy", "cannot hold `import numba`"),
        ("from bese.tools import Box", "`Box` means one thing in bese.tools and another in"),
    ],
)
def test_a_model_that_cannot_be_counted_is_refused(package, model, message):
    with pytest.raises(InputError, match=message):
        build_source(model, package)


def test_a_models_text_is_held_exactly(package):
    chance = random.Random(0)
    for _ in range(100):
        model = "pass\n# " + "".join(chance.choices(["'", '"', "\\", "\t", "\f", "é", "\n#"], k=12))
        assert find_model_source(build_source(model, package).decode()) == model


def test_the_trainer_fits_its_budget_and_agrees_with_its_source():
    assert len(build_script()) <= 40_000
    assert is_source_of(build_source(), build_script())
    allowed = {"torch", "numpy", "sentencepiece", "constriction", "triton", "safetensors"}
    assert {"torch"} < find_libraries(unpack_script(build_script())) <= allowed


def test_the_packed_trainer_defines_every_name_that_it_reads():
    """This covers the paths that no test runs from the packed file, such as those for a GPU."""
    program = unpack_script(build_script())
    tables = [symtable.symtable(program, "train_gpt.py", "exec")]
    defined = {symbol.get_name() for symbol in tables[0].get_symbols() if symbol.is_local()}
    for table in tables:
        tables += table.get_children()
    read = {symbol.get_name() for table in tables for symbol in table.get_symbols() if symbol.is_global()}
    assert read - defined - set(vars(builtins)) == {"__file__"}
