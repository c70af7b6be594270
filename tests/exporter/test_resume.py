import contextlib
import itertools
import json
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

import bese
from bese.corpus import workers
from bese.exporter import appending, encoding, writer
from tests.support import files_in, prose, run_bese, write_jsonl

SETTINGS = {"val_docs": 3000, "shard_tokens": 400_000}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "a.jsonl", prose(15_000))


@pytest.fixture(scope="module")
def uninterrupted(corpus, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    bese.export(corpus, tokenizer, folder, **SETTINGS)
    return files_in(folder)


@contextlib.contextmanager
def failing(owner, name, at_call):
    """Interrupts one call of a function. Yields a list that then holds True."""
    original, calls, failed = getattr(owner, name), itertools.count(), []

    def fail_once(*arguments):
        if next(calls) == at_call:
            failed.append(True)
            raise KeyboardInterrupt
        return original(*arguments)

    always_checkpoint = mock.patch.object(writer, "CHECKPOINT_SECONDS", 0)
    with mock.patch.object(owner, name, fail_once), always_checkpoint, contextlib.suppress(KeyboardInterrupt):
        yield failed


def small_chunks(size):
    start = workers.Workers
    return mock.patch.object(workers, "Workers", lambda *arguments: start(*arguments, chunk_bytes=size))


def interrupt(corpus, tokenizer, folder):
    with failing(writer.Writer, "add", 3):
        bese.export(corpus, tokenizer, folder, **SETTINGS)
    splits = json.loads((folder / "manifest.json.partial").read_text())["splits"]
    return splits["val"]["documents"] + splits["train"]["documents"]


@pytest.mark.parametrize(("owner", "name"), [(appending, "write_at"), (Path, "replace")])
def test_an_interrupt_at_any_write_or_rename_is_made_good(
    corpus, tokenizer, uninterrupted, tmp_path, owner, name
):
    for call in itertools.count():
        folder = tmp_path / str(call)
        with failing(owner, name, call) as failed:
            bese.export(corpus, tokenizer, folder, **SETTINGS)
        if not failed:
            break
        assert not (folder / "manifest.json").exists()
        bese.export(corpus, tokenizer, folder, **SETTINGS)
        assert files_in(folder) == uninterrupted
    assert call > 8


@pytest.mark.parametrize("overwrite", [False, True])
def test_finished_documents_are_not_encoded_again(corpus, tokenizer, uninterrupted, tmp_path, overwrite):
    finished = interrupt(corpus, tokenizer, tmp_path)
    with pytest.raises(bese.InputError, match="unfinished"):
        bese.verify(tmp_path)
    encoded, encode = [], encoding.encode_documents

    def counting(*arguments):
        encoded.append(arguments[-1].texts)
        return encode(*arguments)

    with mock.patch.object(encoding, "encode_documents", counting):
        bese.export(corpus, tokenizer, tmp_path, **SETTINGS, overwrite=overwrite)
    assert 0 < finished == 15_000 - sum(encoded)
    assert files_in(tmp_path) == uninterrupted


def test_a_changed_corpus_is_not_mixed_in(corpus, tokenizer, tmp_path):
    interrupt(corpus, tokenizer, tmp_path / "out")
    (tmp_path / "a.jsonl").write_bytes(corpus.read_bytes().replace(b"nation", b"notion", 1))
    with pytest.raises(bese.InputError, match="unfinished export, made from a corpus that differs"):
        bese.export(tmp_path / "a.jsonl", tokenizer, tmp_path / "out", **SETTINGS)


def test_work_that_did_not_reach_the_disk_is_done_again(corpus, tokenizer, uninterrupted, tmp_path):
    interrupt(corpus, tokenizer, tmp_path)
    shard = tmp_path / "fineweb_val_000000.bin.partial"
    shard.write_bytes(bytes(shard.stat().st_size))
    bese.export(corpus, tokenizer, tmp_path, **SETTINGS)
    assert files_in(tmp_path) == uninterrupted


@pytest.fixture
def arguments(tokenizer, tmp_path):
    tokenizer.save(tmp_path / "tokenizer.json")
    return [
        "--tokenizer",
        tmp_path / "tokenizer.json",
        "-o",
        tmp_path / "out",
        "--val-docs",
        "3000",
        "--shard-tokens",
        "400k",
    ]


def test_a_full_disk(corpus, uninterrupted, arguments, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    done = run_bese("export", corpus, *arguments, preexec_fn=limit_files)
    assert done.returncode == 2
    assert b".bin.partial: File too large" in done.stderr and b"Traceback" not in done.stderr
    assert run_bese("export", corpus, *arguments).returncode == 0
    assert files_in(tmp_path / "out") == uninterrupted


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_real_signal_while_waiting_for_input(corpus, uninterrupted, arguments, tmp_path, stop, status):
    def heed_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs inherit it as ignored

    command = [sys.executable, "-m", "bese", "export", "-", "--threads", "1", *arguments]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, preexec_fn=heed_ctrl_c
    ) as process:
        process.stdin.write(corpus.read_bytes())
        process.stdin.flush()
        while not list(tmp_path.glob("out/*.bin.partial")):
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(stop)
        assert process.wait() == status
    assert run_bese("export", "-", *arguments, input=corpus.read_bytes()).returncode == 0
    found = files_in(tmp_path / "out")
    assert (
        json.loads(found.pop("manifest.json"))["splits"]
        == json.loads(uninterrupted["manifest.json"])["splits"]
    )
    assert found.items() < uninterrupted.items()
