"""A scheduler that dies or freezes. The exporter's tests cover a cluster that works."""

import contextlib
import signal
import subprocess
import sys
from unittest import mock

import pytest

import bese
from bese.corpus import cluster, reading, workers
from bese.exporter import writer
from tests.support import files_in, prose, write_jsonl

# One process is both scheduler and worker, to spare the tests a start-up.
CLUSTER = """
import asyncio, distributed

async def main():
    quiet = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
    async with distributed.Scheduler(port=0, **quiet) as scheduler:
        workers = [await distributed.Worker(scheduler.address, nthreads=1, **quiet) for _ in range(%d)]
        print(scheduler.address, flush=True)
        await scheduler.finished()

asyncio.run(main())
"""


@contextlib.contextmanager
def started_cluster(worker_count=1):
    command = [sys.executable, "-c", CLUSTER % worker_count]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_scheduler_ends_the_export_and_the_same_call_goes_on(
    death, tokenizer, tmp_path, caplog, monkeypatch
):
    corpus = write_jsonl(tmp_path / "a.jsonl", prose(3000))
    bese.export(corpus, tokenizer, tmp_path / "local", 100, shard_tokens=50_000)
    monkeypatch.setattr(workers, "REMOTE_CHUNK_BYTES", 50_000)
    monkeypatch.setattr(writer, "CHECKPOINT_SECONDS", 0)
    map_chunks = reading.CorpusPass.map
    with started_cluster() as (process, address):

        def map_and_kill(*arguments):
            for number, result in enumerate(map_chunks(*arguments)):
                if number == 10:
                    monkeypatch.setattr(cluster, "ANSWER_SECONDS", 1)
                    process.send_signal(death)
                yield result

        with (
            mock.patch.object(reading.CorpusPass, "map", map_and_kill),
            pytest.raises(bese.InputError, match="the Dask scheduler has stopped answering"),
        ):
            bese.export(corpus, tokenizer, tmp_path / "remote", 100, shard_tokens=50_000, scheduler=address)
    assert not [record for record in caplog.records if record.exc_info]
    with caplog.at_level("INFO"):
        bese.export(corpus, tokenizer, tmp_path / "remote", 100, shard_tokens=50_000)
    assert "resuming after" in caplog.text
    assert files_in(tmp_path / "remote") == files_in(tmp_path / "local")


@mock.patch.object(cluster, "WORKER_SECONDS", 0)
def test_a_cluster_with_no_worker_is_not_waited_for_for_ever(tokenizer, tmp_path):
    with started_cluster(worker_count=0) as (_, address), pytest.raises(bese.InputError, match="no worker"):
        bese.export("some text", tokenizer, tmp_path, scheduler=address)
