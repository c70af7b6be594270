"""scripts/export_shards.sh runs here against a `bese` that only prints its arguments."""

import os
import shutil
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts/export_shards.sh"


def test_every_step_reads_and_splits_the_corpus_alike(tmp_path):
    (tmp_path / "bese").write_text('#!/bin/sh\nprintf "%s|" "$@"; echo\n')
    (tmp_path / "bese").chmod(0o755)
    script = shutil.copy(SCRIPT, tmp_path)  # In place, it would prefer the project's own `bese`.
    flags = ["--separator", "-- --", "--vocab-size", "300", "--val-docs=7", "--whole-characters"]
    environment = {"PATH": f"{tmp_path}:{os.defpath}"}
    printed = subprocess.check_output(["sh", script, "a b", "out/", *flags], env=environment, text=True)
    assert printed.splitlines() == [
        f"train|a b|-o|out.tokenizer.json|{'|'.join(flags)}|",
        "export|a b|--tokenizer|out.tokenizer.json|-o|out|--separator|-- --|--val-docs=7|",
        "verify|out|--corpus|a b|--separator|-- --|--val-docs=7|",
    ]
