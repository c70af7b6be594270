import os
import subprocess
import sys
from pathlib import Path

import bpe_fast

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


def test_an_edit_to_a_callee_counts_even_if_the_disk_was_full(tmp_path):
    (tmp_path / "mine/inner").mkdir(parents=True)
    (tmp_path / "mine/inner/outer.py").write_text(
        "from bpe_fast.jit import kernel\nfrom mine.callee import f\n@kernel\ndef g(x):\n    return f(x)\n"
    )

    def result(number, file_limit=-1):
        callee = f"from bpe_fast.jit import helper\n@helper\ndef f(x):\n    return x + {number}\n"
        (tmp_path / "mine/callee.py").write_text(callee)
        script = f"import resource as r; r.setrlimit(r.RLIMIT_FSIZE, ({file_limit}, -1)); "
        script += "from mine.inner.outer import g; print(g(0))"
        environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{Path(bpe_fast.__file__).parents[1]}"}
        return int(subprocess.check_output([sys.executable, "-B", "-c", script], env=environment))

    assert [result(1), result(2, file_limit=2000), result(2)] == [1, 2, 2]
    assert len(list(tmp_path.rglob("*.nbc"))) == 1


FORK = """
import os, signal, sys, threading, time, bese
tokenizer = bese.load(sys.argv[1])
thread = threading.Thread(target=tokenizer.encode, args=["the first call"])
thread.start()
children = []
while not children or (thread.is_alive() and len(children) < 6):
    children.append(os.fork())
    if not children[-1]:
        signal.alarm(30)
        os._exit(tokenizer.decode(tokenizer.encode("a child")) != "a child")
    time.sleep(0.003)
print({os.waitpid(child, 0)[1] for child in children})
"""


def test_a_child_encodes_if_it_was_forked_during_another_threads_first_call(tokenizer, tmp_path):
    tokenizer.decode(tokenizer.encode("compile first"))
    tokenizer.save(tmp_path / "t.json")
    assert subprocess.check_output([sys.executable, "-c", FORK, tmp_path / "t.json"]) == b"{0}\n"


AHEAD = """
import time
from bpe_fast import Batch, jit, warm_up
from bpe_fast.split import masks

with warm_up.compiling_ahead([("split", "gpt2")], threads=2):
    Batch.of([b"a"]).translate(bytes(256))
    while not any(jit.Path(masks._list_starts._cache.cache_path).glob("*_list_starts*.nbc")):
        time.sleep(0.1)
    warm_up.split("gpt2")
print(len(masks._list_starts.stats.cache_hits), len(masks._list_starts.stats.cache_misses))
"""


def test_another_process_compiles_a_later_stage_meanwhile(tmp_path):
    script = "import os; os.sched_getaffinity = lambda _: {0, 1}" + AHEAD
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=200) == b"1 0\n"
