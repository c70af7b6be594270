"""The real Hub client, against a server on loopback that plays the challenge's dataset."""

import hashlib
import http.server
import json
import os
import threading

import pytest

from tests.support import run_bese, write_jsonl, write_shard

PREFIX = "/datasets/willdepueoai/parameter-golf/resolve/main/datasets/"
SHARDS = [
    f"datasets/fineweb10B_sp1024/fineweb_{name}.bin"
    for name in ("val_000000", "train_000000", "train_000001")
]
MANIFEST = {
    "datasets": [
        {"name": "fineweb10B_sp1024", "tokenizer_name": "sp", "stats": {"files_train": 2, "files_val": 1}}
    ],
    "tokenizers": [{"name": "sp", "model_path": "tokenizers/fineweb_1024_bpe.model"}],
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = self.server.files.get(self.path.removeprefix(PREFIX))
        self.send_response(404 if content is None else 200)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(content or b"").hexdigest()}"')
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return content or b""

    def do_GET(self):
        name, content = self.path.removeprefix(PREFIX), self.do_HEAD()
        self.server.downloads.append(name)
        self.wfile.write(content[:-1] + b"!" if name in self.server.corrupted else content)


@pytest.fixture
def hub(tmp_path):
    documents = write_jsonl(tmp_path / "documents", ["one", "two"]).read_bytes()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.downloads, server.corrupted = [], []
        server.files = {
            "manifest.json": json.dumps(MANIFEST).encode(),
            "docs_selected.jsonl": documents,
            "docs_selected.source_manifest.json": json.dumps(
                {"docs_sha256": hashlib.sha256(documents).hexdigest()}
            ).encode(),
            "tokenizers/fineweb_1024_bpe.model": b"model",
            **{
                name: write_shard(tmp_path / "shard", [1, number]).read_bytes()
                for number, name in enumerate(SHARDS)
            },
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    settings = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | settings
    return lambda *flags: run_bese(
        "fetch", "fineweb", "-o", tmp_path / "data", *flags, env=environment, text=True
    )


def test_the_documents_are_sized_first_and_fetched_once(hub, fetch, tmp_path):
    assert "1 file, 32 bytes" in fetch("--dry-run").stdout
    assert "docs_selected.jsonl" not in hub.downloads
    assert [fetch().returncode, fetch().returncode] == [0, 0]
    assert hub.downloads.count("docs_selected.jsonl") == 1
    assert [path.read_bytes() for path in (tmp_path / "data").iterdir()] == [hub.files["docs_selected.jsonl"]]


def test_the_first_shards_come_with_their_tokenizer(hub, fetch, tmp_path):
    assert fetch("--shards", 1).returncode == 0
    files = {
        str(path.relative_to(tmp_path / "data")): path.read_bytes() for path in tmp_path.glob("data/**/*.*")
    }
    assert files == {name: hub.files[name] for name in ("tokenizers/fineweb_1024_bpe.model", *SHARDS[:2])}
    assert "has 2 training shards" in fetch("--shards", 3).stderr


def test_a_damaged_download_is_refused_and_fetched_again(hub, fetch, tmp_path):
    hub.corrupted.append(SHARDS[1])
    done = fetch("--shards", 1)
    assert done.returncode == 2 and "SHA-256" in done.stderr
    assert not (tmp_path / "data" / SHARDS[1]).exists()
    hub.corrupted.clear()
    assert fetch("--shards", 1).returncode == 0


def test_documents_that_are_not_the_published_ones_and_a_missing_file(hub, fetch):
    hub.files["docs_selected.jsonl"] += b"\n"
    assert "SHA-256" in fetch().stderr
    del hub.files[SHARDS[0]]
    done = fetch("--shards", 0)
    assert (
        done.returncode == 2 and f"cannot fetch {SHARDS[0]}" in done.stderr and "Traceback" not in done.stderr
    )
