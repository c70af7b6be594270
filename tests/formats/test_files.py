import os
import subprocess
import sys

import pytest

from bese import InputError
from bese.formats.files import lock_folder, text_encoding


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_only_a_bom_names_the_encoding(encoding):
    for text in "", "plain é 語":
        marked = f"\ufeff{text}".encode(encoding)
        assert marked.decode(text_encoding(marked, "cp1252")) == text
        assert text_encoding(text.encode(encoding), "cp1252") == "cp1252"


def test_a_folder_has_one_writer_by_any_name(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with lock_folder(tmp_path / "out"):
        for name in ("out", "link", "link"):
            with pytest.raises(InputError, match="is writing there"), lock_folder(tmp_path / name):
                pass
    with lock_folder(tmp_path / "link"):
        assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(("name", "cause"), [("file", "it is a file"), ("file/below", "Not a directory")])
def test_a_file_is_no_folder_to_lock(tmp_path, name, cause):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=cause), lock_folder(tmp_path / name):
        pass


FORKING_WRITER = """
import os, sys
from pathlib import Path
from bese.formats.files import lock_folder

with lock_folder(Path(sys.argv[1])):
    if os.fork():
        sys.stdin.read()
print("the child has left the block", flush=True)
sys.stdin.read()
"""


def test_a_forked_child_neither_ends_the_lock_nor_keeps_it_after_a_kill(tmp_path):
    command = [sys.executable, "-c", FORKING_WRITER, os.fspath(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == b"the child has left the block\n"
        with pytest.raises(InputError, match="is writing there"), lock_folder(tmp_path):
            pass
        writer.kill()
        writer.wait()
        with lock_folder(tmp_path):  # The child lives until its standard input is closed.
            pass
