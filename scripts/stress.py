"""Export and verify a JSONL file repeated many times, then export it again under random kills. For Linux.

python scripts/stress.py corpus.jsonl tokenizer.json --repeats 52 --kills 20
"""

import argparse
import filecmp
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def start(*arguments: object) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "bese", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def measure(*arguments: object) -> None:
    started = time.perf_counter()
    _, status, usage = os.wait4(start(*arguments).pid, 0)
    seconds = time.perf_counter() - started
    if status:
        sys.exit(f"bese {' '.join(map(str, arguments))} failed")
    print(f"{arguments[0]}: {seconds:.1f} s, {usage.ru_maxrss * 1024 / 1e6:.0f} MB", flush=True)


def kill_repeatedly(export: list[object], folder: Path, kills: int) -> None:
    """Each kill waits for a random time and a random size, so that they spread over the whole export."""
    total = sum(path.stat().st_size for path in folder.with_name("whole").rglob("*"))
    rng = random.Random(0)
    for target in sorted(rng.uniform(0, 0.97 * total) for _ in range(kills)):
        process = start(*export, "-o", folder)
        time.sleep(rng.uniform(0.1, 2))
        while process.poll() is None and written(folder) < target:
            time.sleep(0.01)
        process.kill()
        if process.wait() != -9:
            sys.exit(f"an export ended by itself, with status {process.returncode}. Raise --repeats.")


def written(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in folder.rglob("*.partial"))
    except FileNotFoundError:  # the export has just removed one
        return 0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("tokenizer")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--kills", type=int, default=0)
    parser.add_argument("--shard-format", default="golf")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        corpus, whole, killed = (Path(scratch, name) for name in ("corpus.jsonl", "whole", "killed"))
        with corpus.open("wb") as stream:
            for _ in range(arguments.repeats):
                with arguments.corpus.open("rb") as source:
                    shutil.copyfileobj(source, stream)
            os.fsync(stream.fileno())
        print(f"{corpus.stat().st_size:,} bytes")
        export = ["export", corpus, "--tokenizer", arguments.tokenizer]
        export += ["--shard-format", arguments.shard_format]
        measure(*export, "-o", whole)
        measure("verify", whole, "--corpus", corpus)
        if arguments.kills:
            kill_repeatedly(export, killed, arguments.kills)
            measure(*export, "-o", killed)
            names = {path.relative_to(top) for top in (whole, killed) for path in top.rglob("*.*")}
            _, different, missing = filecmp.cmpfiles(whole, killed, names, shallow=False)
            if different or missing:
                sys.exit(f"after the kills, these differ: {different + missing}")
            print(f"after {arguments.kills} kills, all {len(names)} files are identical")


if __name__ == "__main__":
    main()
