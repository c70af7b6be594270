import json
import subprocess
import sys
import time
from unittest import mock

import distributed
import pytest

import bese
from bese.corpus import workers
from bese.exporter.writer import Writer
from tests.exporter.trainers import tree
from tests.support import files_in, prose, write_jsonl


@pytest.fixture
def cluster(tmp_path):
    """A real scheduler and two workers, each in a process of its own."""

    def start(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
        command += ["--dashboard-address", "127.0.0.1:0", "--scheduler-file", tmp_path / "scheduler.json"]
        return subprocess.Popen(command, stderr=subprocess.DEVNULL)

    processes = [
        start("scheduler", "--port", "0"),
        *(start("worker", "--nthreads", "1", "--no-nanny") for _ in "12"),
    ]
    try:
        while not (tmp_path / "scheduler.json").exists():
            assert processes[0].poll() is None
            time.sleep(0.1)
        with distributed.Client(scheduler_file=tmp_path / "scheduler.json", set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield json.loads((tmp_path / "scheduler.json").read_text())["address"], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


@mock.patch.object(workers, "REMOTE_CHUNK_BYTES", 100_000)
def test_a_cluster_that_loses_a_worker_writes_the_same_shards(cluster, tokenizer, tmp_path):
    address, (doomed, _) = cluster
    corpus = write_jsonl(tmp_path / "a.jsonl", prose(5000))
    bese.export(corpus, tokenizer, tmp_path / "local", 500, shard_tokens=200_000)
    expected = bese.verify(tmp_path / "local", corpus)
    added, add = [], Writer.add

    def add_and_kill(writer, documents):
        added.append(len(documents.origins))
        if len(added) == 4:
            doomed.kill()
        add(writer, documents)

    with mock.patch.object(Writer, "add", add_and_kill):
        bese.export(corpus, tokenizer, tmp_path / "remote", 500, shard_tokens=200_000, scheduler=address)
    assert len(added) > 15 and doomed.wait() == -9
    assert files_in(tmp_path / "remote") == files_in(tmp_path / "local")
    assert bese.verify(tmp_path / "remote", corpus, scheduler=address) == expected

    caseops = bese.train(prose(40), 300, transform="caseops")  # It needs a sidecar, and datatrove an index.
    for name, scheduler in ("here", None), ("there", address):
        options = {"shard_tokens": 200_000, "shard_format": "datatrove", "scheduler": scheduler}
        bese.export(corpus, caseops, tmp_path / name, 500, **options)
    assert tree(tmp_path / "there") == tree(tmp_path / "here")
    assert bese.verify(tmp_path / "there", corpus, scheduler=address) == bese.verify(
        tmp_path / "here", corpus
    )

    sources = [corpus, write_jsonl(tmp_path / "b.jsonl", prose(300) * 2 + prose(200, seed=5))]
    options = {"weights": [2, 1], "shuffle": 1, "dedup": True, "max_tokens": 400_000, "overwrite": True}
    for name, scheduler in ("here", None), ("there", address):
        bese.export(sources, tokenizer, tmp_path / name, scheduler=scheduler, **options)
    assert tree(tmp_path / "there") == tree(tmp_path / "here")
    assert bese.verify(tmp_path / "there", sources, scheduler=address, strict=True).ok

    corpus.write_bytes(corpus.read_bytes() + b"broken\n")
    with pytest.raises(bese.InputError, match=r"a.jsonl, line 5001"):
        bese.export(corpus, tokenizer, tmp_path / "broken", scheduler=address)
