import os
import subprocess
import sys

SCRIPT = """
import logging
from bpe_fast import Batch
logging.basicConfig(level="INFO")
print(Batch.of([b"ab"]).translate(bytes(range(256)).upper()).to_list())
"""


def test_compiling_is_announced_once_and_survives_a_damaged_cache(tmp_path):
    def compiles():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
        assert done.stdout == "[b'AB']\n", done.stderr
        return "compiling" in done.stderr

    assert compiles()
    assert not compiles()
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(path.read_bytes()[:40])
    assert compiles()
