import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import bpe_fast
from bpe_fast.jit import kernel

SCRIPT = """
import logging, sys
from bpe_fast import Batch
logging.basicConfig(level="INFO")
print(Batch.of([b"ab"]).translate(bytes(range(256)).upper()).to_list(), "numba" in sys.modules)
"""


def test_numba_is_imported_and_announced_only_for_an_empty_or_damaged_cache(tmp_path):
    def compiles():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
        assert done.stdout == f"[b'AB'] {'compiling' in done.stderr}\n", done.stderr
        return "compiling" in done.stderr

    assert compiles()
    assert not compiles()
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert compiles()


class Pair(NamedTuple):
    values: np.ndarray
    scale: float


class Swapped(NamedTuple):
    scale: float
    values: np.ndarray


@kernel
def scaled_sum(pair, negates):
    total = 0
    for value in pair.values:
        total += value * pair.scale
    return -total if negates else total, len(pair.values) > 3


def test_each_kind_of_argument_gets_code_of_its_own():
    values = np.arange(-3, 5)
    arrays = [values, values[::-2], values.astype(np.uint8), np.frombuffer(values.tobytes(), int), values[:0]]
    pairs = [*(Pair(array, 3) for array in arrays), Pair(values, 0.5), Pair(values, np.int32(2))]
    for negates in False, np.True_:
        for pair in (*pairs, Swapped(2**40, values)):
            total = sum(pair.values.tolist()) * pair.scale
            assert scaled_sum(pair, negates) == (-total if negates else total, len(pair.values) > 3)
    with pytest.raises(OverflowError):
        scaled_sum(Pair(values, 2**63), False)
    with pytest.raises(Exception, match=">i8"):
        scaled_sum(Pair(values.astype(">i8"), 3), False)


BEYOND = """
import numpy as np, pytest
from bpe_fast.batch import _translate
from bpe_fast.chain import Chain

arguments = np.ones(2, np.uint8), np.ones(256, np.uint8), np.ones(1, np.uint8)
pytest.raises(IndexError, _translate, *arguments)
chain = Chain()
chain.add(_translate, *arguments)
pytest.raises(IndexError, chain._as_function(), "")
"""


def test_a_bounds_check_raises_from_a_call_and_from_a_chain():
    subprocess.run([sys.executable, "-c", BEYOND], env=os.environ | {"NUMBA_BOUNDSCHECK": "1"}, check=True)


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
        environment["NUMBA_CACHE_DIR"] = str(tmp_path / "cache")
        return int(subprocess.check_output([sys.executable, "-B", "-c", script], env=environment))

    assert [result(1), result(2, file_limit=200), result(2)] == [1, 2, 2]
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
import pathlib, time
from bpe_fast import Batch, compiler, warm_up

with warm_up.compiling_ahead([("split", "gpt2")], threads=2):
    Batch.of([b"a"]).translate(bytes(256))
    while not any(pathlib.Path(os.environ["NUMBA_CACHE_DIR"]).rglob("*_list_starts*.nbc")):
        time.sleep(0.1)
    del compiler.compile_kernel
    warm_up.split("gpt2")
"""


def test_another_process_compiles_a_later_stage_meanwhile(tmp_path):
    script = "import os; os.sched_getaffinity = lambda _: {0, 1}" + AHEAD
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, timeout=200, check=True)
