import gzip
import io
import itertools
import json
import time
import zipfile

import pyarrow.parquet
import pytest

import bese
from bese.corpus.reading import Corpus
from bese.corpus.workers import start_workers
from bese.storage import download, web
from bpe_fast import Batch
from tests.corpus.web_server import serving
from tests.support import files_in, prose, read_corpus

DOCUMENTS = prose(600)
EXPECTED = [text.encode() for text in DOCUMENTS]
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS).encode()
CHANGED = JSONL.replace(b"peace", b"PEACE")
KINDS_OF_SERVER = pytest.mark.parametrize(("ranges", "tags"), [*itertools.product([True, False], repeat=2)])


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(download, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(download, "PIECE_BYTES", 30_000)
    monkeypatch.setattr(web, "BLOCK_BYTES", 20_000)
    with serving({"/c.jsonl": JSONL}) as server:
        yield server


def read(server, path="/c.jsonl"):
    return read_corpus(bese.Location(server.url + path))


def test_each_format_is_downloaded_once_for_an_export(server, tokenizer, tmp_path):
    parquet = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": DOCUMENTS}), parquet)
    server.files |= {"/c.parquet?a=b.txt": parquet.getvalue(), "/c.json.gz": gzip.compress(JSONL)}
    bese.export(DOCUMENTS, tokenizer, tmp_path / "local", None)
    for number, (path, content) in enumerate(server.files.items()):
        server.sent = 0
        bese.export(bese.Location(server.url + path), tokenizer, tmp_path / str(number), None)
        assert files_in(tmp_path / str(number)) == files_in(tmp_path / "local")
        assert server.sent == len(content)


@pytest.mark.parametrize("path", ["/c.jsonl?sig=a%2Fb%2f%7e%41+c=&&x=a::b[*]", "/a%2Fb/../c//d.jsonl"])
def test_an_address_is_sent_as_typed_also_after_a_redirect(server, path):
    server.files, server.redirects = {path: JSONL}, {"/moved": server.url + path}
    assert read(server, path) == read(server, "/moved") == EXPECTED


def test_only_what_http_cannot_carry_is_quoted(server):
    server.files = {"/my%20donn%C3%A9es%2f.jsonl": JSONL}
    assert read(server, "/my données%2f.jsonl#part") == EXPECTED


def test_a_password_in_the_address_is_sent(server):
    assert read_corpus(bese.Location(server.url.replace("//", "//me:p%40ss@") + "/c.jsonl")) == EXPECTED
    assert {headers["Authorization"] for _, _, headers in server.requests} == {"Basic bWU6cEBzcw=="}


@pytest.mark.parametrize(("status", "requests"), [(401, 2), (403, 2), (404, 2), (429, 5), (503, 5)])
def test_an_error_gives_the_real_status(server, status, requests):
    server.statuses = dict.fromkeys(["HEAD", "GET"], itertools.repeat(status))
    with pytest.raises(bese.InputError, match=f"c.jsonl: the server answers HTTP {status}") as raised:
        read(server)
    assert ("no such file" in str(raised.value)) == (status == 404)
    assert len(server.requests) == requests


@pytest.mark.parametrize("head", [[429, 503], [403], [501]])
def test_a_passing_failure_is_tried_again(server, head):
    server.statuses = {"HEAD": iter(head), "GET": iter([500, 429, 502, None, 504])}
    assert read(server) == EXPECTED


def test_a_server_says_how_long_to_wait(server):
    server.headers, server.statuses["GET"] = {"Retry-After": "1"}, iter([429])
    began = time.monotonic()
    assert read(server) == EXPECTED
    assert time.monotonic() - began >= 1
    server.headers, server.statuses["GET"] = {"Retry-After": "Fri, 31 Dec 2100 23:59:59 GMT"}, iter([503])
    with pytest.raises(bese.InputError, match=r"HTTP 503.*asks for a wait"):
        read(server)


@KINDS_OF_SERVER
@pytest.mark.parametrize("states_length", [True, False])
def test_a_dropped_connection_is_continued(server, ranges, tags, states_length):
    server.has_ranges, server.has_tags, server.states_length = ranges, tags, states_length
    server.cuts = itertools.repeat(15_000) if ranges else iter([100_000, 0, 50_000])
    assert read(server) == EXPECTED
    if ranges and tags:
        assert server.sent == len(JSONL)


def test_a_connection_that_always_drops_is_given_up(server):
    server.has_ranges, server.cuts = False, itertools.repeat(1000)
    with pytest.raises(bese.InputError, match="keeps breaking after 1,000 bytes"):
        read(server)


def test_a_body_that_the_server_compressed_starts_again(server):
    server.files["/c.jsonl"], server.headers = gzip.compress(JSONL), {"Content-Encoding": "gzip"}
    server.cuts = iter([20_000])
    assert read(server) == EXPECTED


def test_silence_is_limited_and_the_total_time_is_not(server, monkeypatch):
    monkeypatch.setattr(download, "SILENCE_SECONDS", 0.5)
    server.step, server.pauses = len(JSONL) // 20, itertools.repeat(0.04)
    assert read(server) == EXPECTED
    server.pauses = iter([0, 5])
    assert read(server) == EXPECTED
    server.pauses = itertools.repeat(5)
    with pytest.raises(bese.InputError, match="the server sent nothing for 1 s"):
        read(server)


@KINDS_OF_SERVER
@pytest.mark.parametrize("changed", [CHANGED, JSONL[:50_000]], ids=["same size", "shorter"])
def test_a_file_that_changes_across_a_dropped_connection_is_refused(server, ranges, tags, changed):
    server.has_ranges, server.has_tags, server.cuts = ranges, tags, iter([100_000])
    server.on_request = lambda _: server.sent and server.files.update({"/c.jsonl": changed})
    with pytest.raises(bese.InputError, match=r"c.jsonl: it changed while it was being read"):
        read(server)


@KINDS_OF_SERVER
def test_a_file_that_changes_between_passes_is_refused(server, ranges, tags):
    server.has_ranges, server.has_tags = ranges, tags
    corpus = Corpus(bese.Location(server.url + "/c.jsonl"))
    with start_workers(1) as workers:
        with corpus.start_pass(workers, None) as reading:
            assert sum(batch.texts for _, batch in reading.map(Batch.copy)) == len(DOCUMENTS)
        server.files["/c.jsonl"] = JSONL + b'{"text": "more"}\n'
        with pytest.raises(bese.InputError, match="it changed"), corpus.start_pass(workers, None) as reading:
            list(reading.map(Batch.copy))


def test_a_file_that_is_overwritten_during_one_transfer_is_refused(server):
    def overwrite(path, body):
        server.files[path] = CHANGED
        return body[:100_000] + CHANGED[100_000:]

    server.alter = overwrite
    with pytest.raises(bese.InputError, match="it changed"):
        read(server)


def test_a_new_tag_on_the_same_bytes_is_no_change(server):
    server.has_tags = False
    server.on_request = lambda _: server.headers.update({"ETag": f'"{len(server.requests)}"'})
    assert read(server) == EXPECTED


def test_a_file_in_an_archive_on_a_server(server):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("c.jsonl", JSONL)
    server.files = {"/c.zip?sig=a%2Fb": content.getvalue()}
    server.statuses["GET"] = iter([503])
    assert read_corpus(bese.Location(f"zip://c.jsonl::{server.url}/c.zip?sig=a%2Fb")) == EXPECTED
    server.statuses = dict.fromkeys(["HEAD", "GET"], itertools.repeat(403))
    with pytest.raises(bese.InputError, match="403"):
        read_corpus(bese.Location(f"zip://c.jsonl::{server.url}/other.zip"))


def test_a_login_is_not_sent_on_to_another_server(server):
    with serving({"/c.jsonl": JSONL}) as other:
        server.redirects = {"/a": "/b", "/b": other.url + "/c.jsonl", "/loop": "/loop"}
        assert read_corpus(bese.Location(server.url.replace("//", "//me:pass@") + "/a")) == EXPECTED
    assert all(headers["Authorization"] for _, _, headers in server.requests)
    assert not any(headers["Authorization"] for _, _, headers in other.requests)
    with pytest.raises(bese.InputError, match="redirects too many times"):
        read(server, "/loop")


@pytest.mark.parametrize("login", ["me:SECRET", "SECRET", "me:SECRET@SECRET", "me:SECRET SECRET"])
@pytest.mark.parametrize("path", ["/gone.jsonl", "/bad.jsonl", "/c.jsonl"])
def test_no_message_log_or_file_holds_a_secret(server, command, tokenizer, tmp_path, caplog, login, path):
    server.files = {"/c.jsonl?a=SECRET%20SECRET": JSONL, "/bad.jsonl?a=SECRET%20SECRET": JSONL + b"{"}
    server.statuses["GET"], server.cuts = iter([503]), iter([50_000])
    tokenizer.save(tmp_path / "t.json")
    url = server.url.replace("//", f"//{login}@") + f"{path}?a=SECRET SECRET"
    with caplog.at_level("DEBUG"):
        status, out, err = command("export", url, "--tokenizer", tmp_path / "t.json", "-o", tmp_path / "out")
    assert status == (0 if path == "/c.jsonl" else 2) and server.url + path in err
    assert "SECRET" not in out + err + caplog.text
    assert not any(b"SECRET" in file.read_bytes() for file in tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "zip://c.jsonl::http://me:SECRET@{}/gone.zip?a=SECRET", "-o", "t.json"],
        ["train", "memory://me:SECRET@bucket/gone.jsonl?a=SECRET", "-o", "t.json"],
        ["inspect", "http://me:SECRET@{}/tokenizer.json?SECRET"],
        ["inspect", "a", "http://me:SECRET/SECRET@{}/tokenizer.json#SECRET"],
        ["inspect", "/home/SECRET/gone.json"],
    ],
)
def test_an_address_in_any_argument_is_shown_without_its_secrets(server, command, monkeypatch, arguments):
    monkeypatch.setenv("HOME", "/home/SECRET")
    status, _, err = command(*(word.format(server.url.removeprefix("http://")) for word in arguments))
    assert status == 2 and "SECRET" not in err and (".json" in err or ".zip" in err)
