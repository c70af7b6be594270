"""The real Hub client, against a server on loopback that plays the challenge's dataset."""

import functools
import hashlib
import itertools
import json
import random
import shutil
from unittest import mock

import huggingface_hub
import pytest

from bese.formats.files import lock_folder
from bese.storage import download
from tests.corpus.web_server import serving
from tests.support import write_shard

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
DOCUMENTS, CONTENT = PREFIX + "docs_selected.jsonl", random.Random(0).randbytes(300_000)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    source_manifest = {"docs_sha256": hashlib.sha256(CONTENT).hexdigest()}
    files = {
        "manifest.json": json.dumps(MANIFEST).encode(),
        "docs_selected.jsonl": CONTENT,
        "docs_selected.source_manifest.json": json.dumps(source_manifest).encode(),
        "tokenizers/fineweb_1024_bpe.model": b"model",
        **{
            name: write_shard(tmp_path / "shard", [1, number]).read_bytes()
            for number, name in enumerate(SHARDS)
        },
    }
    with serving({PREFIX + name: content for name, content in files.items()}) as server:
        server.headers["X-Repo-Commit"] = "c" * 40
        url = functools.partial(huggingface_hub.hf_hub_url, endpoint=server.url)
        monkeypatch.setattr(huggingface_hub, "hf_hub_url", url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        monkeypatch.setattr(download, "FIRST_WAIT_SECONDS", 0.001)
        yield server


@pytest.fixture
def fetch(hub, command, tmp_path):
    return lambda *flags: command("fetch", "fineweb", "-o", tmp_path / "data", *flags)


def ranges_asked(hub):
    return [
        headers["Range"] for method, path, headers in hub.requests if (method, path) == ("GET", DOCUMENTS)
    ]


def fetched(tmp_path):
    return [path.read_bytes() for path in (tmp_path / "data").rglob("*")]


def break_off(hub, fetch, size):
    """Leave the start of the documents, as a kill would."""
    hub.cuts, hub.statuses["GET"] = iter([None, size]), iter([None, None, 403])
    assert fetch()[0] == 2
    hub.requests.clear()


def test_the_documents_are_sized_first_and_fetched_once(hub, fetch, tmp_path):
    assert "1 file, 300,000 bytes" in fetch("--dry-run")[1]
    assert not ranges_asked(hub) and not (tmp_path / "data").exists()
    assert [fetch()[0], fetch()[0]] == [0, 0]
    assert ranges_asked(hub) == [None] and fetched(tmp_path) == [CONTENT]


def test_a_variant_without_shards_is_a_usage_error(fetch):
    status, _, message = fetch("--dry-run", "--variant", "sp8192")
    assert status == 2 and "Add --shards" in message
    assert "--variant" not in fetch("--dry-run")[2]


def test_the_first_shards_come_with_their_tokenizer(hub, fetch, tmp_path):
    assert fetch("--shards", 1)[0] == 0
    files = {
        str(path.relative_to(tmp_path / "data")): path.read_bytes() for path in tmp_path.glob("data/**/*.*")
    }
    assert files == {
        name: hub.files[PREFIX + name] for name in ("tokenizers/fineweb_1024_bpe.model", *SHARDS[:2])
    }
    assert "has 2 training shards" in fetch("--shards", 3)[2]


def test_a_damaged_download_is_refused_and_fetched_again(hub, fetch, tmp_path):
    hub.alter = lambda path, body: body[:-1] + b"!" if path.endswith(SHARDS[1]) else body
    status, _, message = fetch("--shards", 1)
    assert status == 2 and "SHA-256" in message
    assert not (tmp_path / "data" / SHARDS[1]).exists()
    hub.alter = lambda path, body: body
    assert fetch("--shards", 1)[0] == 0


def test_documents_that_are_not_the_published_ones_and_a_missing_file(hub, fetch):
    hub.files[DOCUMENTS] += b"\n"
    assert "SHA-256" in fetch()[2]
    del hub.files[PREFIX + SHARDS[0]]
    status, _, message = fetch("--shards", 0)
    assert status == 2 and f"cannot fetch {SHARDS[0]}: the server answers HTTP 404" in message


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_restart_asks_only_for_the_rest(hub, fetch, tmp_path, has_ranges):
    break_off(hub, fetch, 21_000)
    hub.has_ranges = has_ranges
    assert fetch()[0] == 0
    assert ranges_asked(hub) == ["bytes=21000-"] and fetched(tmp_path) == [CONTENT]


def test_a_damaged_start_is_fetched_again(hub, fetch, tmp_path):
    break_off(hub, fetch, 21_000)
    next(tmp_path.glob("data/.download/*")).write_bytes(bytes(21_000))
    assert fetch()[0] == 0
    assert ranges_asked(hub) == ["bytes=21000-", None] and fetched(tmp_path) == [CONTENT]


def test_only_a_usable_start_counts_as_progress(hub, fetch, tmp_path):
    break_off(hub, fetch, 21_000)
    stale = tmp_path / "data/.download/other.incomplete"
    stale.write_bytes(CONTENT)
    with mock.patch.object(shutil, "disk_usage", return_value=mock.Mock(free=278_999)):
        assert "279,000 bytes are needed" in fetch()[2]
    assert not stale.exists() and not ranges_asked(hub)


def test_rate_limits_failures_and_dropped_connections_are_outlasted(hub, fetch, tmp_path):
    hub.statuses = {"HEAD": iter([429, None, 503]), "GET": iter([503, None, 429, None, 500])}
    hub.cuts = itertools.repeat(25_000)
    with mock.patch("huggingface_hub.utils._http.time") as clock:
        assert fetch()[0] == 0
    assert clock.sleep.call_count == 2 and fetched(tmp_path) == [CONTENT]


def test_the_token_goes_to_the_hub_and_not_to_its_storage(hub, fetch, tmp_path):
    with serving({"/blob?sig=a%2fb": CONTENT}) as storage:
        hub.redirects[DOCUMENTS] = storage.url.replace("127.0.0.1", "localhost") + "/blob?sig=a%2fb"
        hub.on_request = lambda method: hub.headers.update(
            {"X-Linked-Size": str(len(hub.files[hub.requests[-1][1]]))}
        )
        assert fetch()[0] == 0
    assert {headers["Authorization"] for _, _, headers in hub.requests} == {"Bearer hf_made_up"}
    assert {headers["Authorization"] for _, _, headers in storage.requests} == {None}
    assert fetched(tmp_path) == [CONTENT]


def test_two_downloads_do_not_share_a_folder(hub, fetch, tmp_path):
    with lock_folder(tmp_path / "data"):
        assert "is writing there" in fetch()[2]


def test_the_download_goes_through_the_proxy_of_the_environment(hub, fetch, tmp_path, monkeypatch):
    assert fetch("--dry-run")[0] == 0  # The Hub's client keeps the settings of its first request.
    with serving({hub.url + path: content for path, content in hub.files.items()}) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert fetch()[0] == 0
    assert proxy.sent > len(CONTENT) and not ranges_asked(hub) and fetched(tmp_path) == [CONTENT]
