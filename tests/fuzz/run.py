"""Feed damaged files to the readers. Each must give a right result or an InputError, within the caps.

    NUMBA_BOUNDSCHECK=1 python -m tests.fuzz.run FOLDER --cases 5000 --seed 1 [--only tokenizer,shards]

A case depends only on its target, the seed and its number. The input of each one that fails stays in FOLDER.
"""

import argparse
import contextlib
import faulthandler
import random
import resource
import shutil
import signal
import sys
import traceback
import warnings
from pathlib import Path

import psutil

import bese
from tests.fuzz.corpus_targets import CORPUS_TARGETS
from tests.fuzz.model_targets import MODEL_TARGETS
from tests.fuzz.shard_targets import SHARD_TARGETS
from tests.fuzz.tokenizer_targets import TOKENIZER_TARGETS

TARGETS = CORPUS_TARGETS | TOKENIZER_TARGETS | SHARD_TARGETS | MODEL_TARGETS
CPU_SECONDS = 30  # for one case, which may have to compile a kernel
EXTRA_MEMORY = 3 << 30  # A zstd frame may ask for a window of 2 GiB.


@contextlib.contextmanager
def capped():
    """Past the time, the process prints its stack and ends, since Python cannot interrupt a kernel."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + EXTRA_MEMORY, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def fuzz(name, cases, seed, folder):
    """Return the number of cases that failed.

    A target takes a folder, checks its undamaged samples, and returns the function for one case.
    """
    (folder / name).mkdir(parents=True)
    try_case = TARGETS[name](folder / name)
    refused = failed = 0
    for number in range(cases):
        place = folder / f"{name}-{seed}-{number}"
        place.mkdir()
        try:
            with capped():
                try_case(random.Random(place.name), place)
        except bese.InputError:
            refused += 1
        except Exception:
            failed += 1
            print(f"FAILED {place}\n{traceback.format_exc(limit=-3)[-1500:]}")
            continue
        shutil.rmtree(place)
    print(f"{name}: {cases - refused - failed} read, {refused} refused, {failed} failed", flush=True)
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", type=int, default=1000, help="for each target")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default=",".join(TARGETS))
    given = parser.parse_args()
    warnings.simplefilter("ignore", bese.BeseWarning)
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    return int(sum(fuzz(name, given.cases, given.seed, given.folder) for name in given.only.split(",")) > 0)


if __name__ == "__main__":
    sys.exit(main())
