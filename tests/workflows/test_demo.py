import re
import subprocess
import sys

import bese
from bese.workflows.demo import EMBEDDED_CORPUS, MAX_TOKENS
from tests.support import prose, read_jsonl

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from bese.cli.main import main; main()"


def test_the_embedded_corpus_is_what_its_note_says():
    texts = read_jsonl(EMBEDDED_CORPUS)
    note = EMBEDDED_CORPUS.with_name("README.md").read_text()
    assert f"the {len(texts)} State" in note and f"{len(''.join(texts).encode()):,} bytes" in note


def test_the_demo_takes_one_book(command, tmp_path):
    (tmp_path / "book.txt").write_text("".join(prose(100)), "utf-8")
    bese.export(prose(5), bese.train("ab", 261), tmp_path / "demo/bytes", max_tokens=MAX_TOKENS)
    (tmp_path / "demo/loss.png").write_text("an earlier demo's")
    status, out, _ = command("demo", "--corpus", tmp_path / "book.txt", "-o", tmp_path / "demo")
    assert status == 0
    assert out.count("bytes: ok") == 3 and len(re.findall("documents: LOSSY", out)) == 1
    assert re.search(r"val_bpb \d\.\d+ for the GPT, \d\.\d+ for counted bigrams; lossless.*\nSample: ", out)


def test_without_torch_the_tokenizers_half_still_runs(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, "demo", "-o", tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "65 of 65 documents" in done.stdout and "pip install 'bese[gpt]'" in done.stdout


def test_the_demo_replaces_no_other_work(command, tmp_path):
    bese.export(prose(5), bese.train("ab", 261), tmp_path / "a/bytes")
    (tmp_path / "b/run").mkdir(parents=True)
    (tmp_path / "b/run/run.json").write_text("{}")
    for name in "ab":
        status, _, err = command("demo", "-o", tmp_path / name)
        assert status == 2 and "no demo wrote it" in err
