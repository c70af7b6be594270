"""Export and verify a repeated JSONL file, then export it again under random kills. It needs Linux.

python scripts/stress.py corpus.jsonl tokenizer.json --repeats 52 --kills 20
"""

import argparse
import filecmp
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any


def start(*arguments: object, stderr: Any = subprocess.DEVNULL) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "bese", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr)


def measure(*arguments: object) -> None:
    """Run a command, and print its time and its peak memory."""
    started = time.perf_counter()
    _, status, usage = os.wait4(start(*arguments, stderr=sys.stderr).pid, 0)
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
        while process.poll() is None and bytes_written(folder) < target:
            time.sleep(0.01)
        process.kill()
        if process.wait() != -9:
            sys.exit(f"an export ended by itself, with status {process.returncode}. Raise --repeats.")


def write_repeated(source: Path, target: Path, repeats: int) -> None:
    with target.open("wb") as stream:
        for _ in range(repeats):
            with source.open("rb") as lines:
                stream.writelines(line if line.endswith(b"\n") else line + b"\n" for line in lines)
        stream.flush()
        os.fsync(stream.fileno())


def bytes_written(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in folder.rglob("*.partial"))
    except FileNotFoundError:  # The export has just removed a file.
        return 0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path, help="Repeat this uncompressed JSONL file.")
    parser.add_argument("tokenizer")
    parser.add_argument(
        "--repeats", type=int, default=1, help="Write this many copies to a temporary folder."
    )
    parser.add_argument("--kills", type=int, default=0, help="Kill a second export this many times.")
    parser.add_argument("--shard-format", default="golf")
    arguments = parser.parse_args()
    if not arguments.corpus.is_file():
        parser.error(f"{arguments.corpus}: there is no such file.")
    with tempfile.TemporaryDirectory() as scratch:
        corpus, whole, killed = (Path(scratch, name) for name in ("corpus.jsonl", "whole", "killed"))
        write_repeated(arguments.corpus, corpus, arguments.repeats)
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
