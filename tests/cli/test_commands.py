import json
import subprocess
import sys

import pytest

import bese
from bese.cli.main import COMMANDS
from tests.support import run_bese, write_jsonl


@pytest.fixture
def folder(tokenizer, documents, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", documents)
    tokenizer.save("tokenizer.json")
    bese.export(documents, tokenizer, "shards", val_docs=4)
    return tmp_path


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(command, name):
    status, out, _ = command(name, "--help")
    assert status == 0 and out.lower().startswith(f"usage: bese {name}")


def test_help_imports_nothing_heavy():
    script = "import sys, bese.cli.main as m; m.cli(['--help'], standalone_mode=False); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "click" in modules and not {"numba", "numpy", "torch"} & set(modules)


def test_train_and_export_pick_the_same_validation_share(command, folder):
    _, _, trained = command("train", "a.jsonl", "--alphabet", "bese", "-o", "bese.json")
    status, out, exported = command("export", "a.jsonl", "--tokenizer", "bese.json", "-o", "out")
    notices = [
        [line for line in err.splitlines() if line.startswith("validation:")] for err in (trained, exported)
    ]
    assert status == 0 and "LOSSY" in out and notices[0] == notices[1] != []
    status, out, _ = command("verify", "out", "--corpus", "a.jsonl", "--json")
    report = json.loads(out)
    assert (status, report["ok"], report["lossless"], report["validation_in_tokenizer"]) == (
        0,
        True,
        False,
        0,
    )
    assert list(report["splits"]["val"]) == [
        "documents",
        "tokens",
        "source_bytes",
        "counted_bytes",
        "exact_documents",
    ]
    assert command("verify", "out", "--corpus", "a.jsonl", "--strict")[0] == 1
    assert "| val |" in command("verify", "out", "--corpus", "a.jsonl", "--markdown")[1]


def test_verify_reads_the_corpus_as_export_did(command, folder):
    (folder / "b.txt").write_bytes("één\r\n--\r\ntwee\r\n--\r\ndrie".encode("cp1252"))
    flags = ["--encoding", "cp1252", "--newlines", "lf", "--separator", r"\n--\n"]
    assert command("export", "b.txt", *flags, "--tokenizer", "tokenizer.json", "-o", "out")[0] == 0
    assert (
        json.loads(command("verify", "out", "--corpus", "b.txt", "--json")[1])["splits"]["train"][
            "source_bytes"
        ]
        == 8
    )


def test_any_bytes_go_through_encode_and_decode(folder):
    ids = run_bese("encode", "tokenizer.json", input=bytes(range(256))).stdout
    assert run_bese("decode", "tokenizer.json", input=ids).stdout == bytes(range(256))


def test_arguments_instead_of_stdin(command, folder, tokenizer):
    ids = tokenizer.encode("the nation")
    assert command("encode", "tokenizer.json", "the nation")[1] == " ".join(map(str, ids)) + "\n"
    assert command("encode", "tokenizer.json", "")[1] == "\n"
    assert command("decode", "tokenizer.json", *ids)[1] == "the nation"


def test_tokens_are_shown_as_the_text_that_they_are(command, folder):
    bese.train("[bold]<b>\x1b[0m\n", 273, split="none").save("odd.json")
    assert command("encode", "odd.json", "[bold]<b>\x1b[0m\n#", "--pieces")[1] == "[bold]<b>\\x1b[0m\\n|#\n"
    listing = command("inspect", "odd.json")[1]
    assert '"[bold]<b>\\x1b[0m\\n"' in listing and "merge 13: " in listing and "\x1b" not in listing
    assert json.loads(command("inspect", "odd.json", "--json")[1])["vocab"][-1] == "[bold]<b>\x1b[0m\n"


def test_inspect_a_shard_folder(command, folder):
    assert json.loads(command("inspect", "shards", "--json")[1])["splits"]["val"]["documents"] == 4
    (folder / "shards/manifest.json").unlink()
    assert "no manifest" in command("inspect", "shards")[1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train gone.txt -o new.json", "gone.txt: no such file"),
        ("train a.jsonl --vocab-size 10 -o new.json", "260 ids"),
        ("train a.jsonl -o a.jsonl", "also an input"),
        ("train . -o a.jsonl", "also an input"),
        ("verify shards --corpus shards", "also the corpus"),
        ("export . --tokenizer tokenizer.json -o .", "also the corpus"),
        ("train a.jsonl -o shards", "is a folder"),
        ("train a.jsonl --text-field body -o new.json", "a.jsonl, line 1"),
        ("train a.jsonl --encoding klingon -o new.json", "no encoding"),
        ("encode a.jsonl text", "a.jsonl: cannot use this tokenizer"),
        ("encode gone.json text", "gone.json"),
        ("decode tokenizer.json 320", "from 0 to 319"),
        ("decode tokenizer.json -1", "from 0 to 319"),
        ("decode tokenizer.json x", "'x' is no id"),
        ("export a.jsonl --tokenizer tokenizer.json -o tokenizer.json", "is a file"),
        ("export a.jsonl --tokenizer tokenizer.json -o shards --val-docs 5", "--overwrite"),
        ("export a.jsonl --tokenizer tokenizer.json -o new --prefix ../x", "prefix"),
        ("verify gone", "no such folder"),
        ("verify .", "no shards"),
        ("verify shards --corpus gone.txt", "gone.txt"),
        ("verify shards --lut a.jsonl", "a.jsonl"),
        ("convert tokenizer.json --to sentencepiece -o new.json", "cannot convert"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(command, folder, line, cause):
    status, out, err = command(*line.split())
    [error] = [
        text for text in err.splitlines() if not text.startswith(("validation:", "compiling", ".: left out"))
    ]
    assert (status, out) == (2, "") and error.startswith("error: ") and cause in error
    assert not list(folder.glob("new*"))


def test_shards_of_another_tokenizer_or_corpus_exit_1(command, folder, documents):
    bese.train(documents, 300).save("other.json")
    assert command("verify", "shards", "--tokenizer", "other.json")[0] == 1
    assert command("verify", "shards", "--corpus", write_jsonl(folder / "b.jsonl", documents[::-1]))[0] == 1


def test_a_flag_overrules_the_manifest_even_with_its_default_value(command, folder):
    (folder / "b.jsonl").write_text(
        (folder / "a.jsonl").read_text("utf-8").replace('"text"', '"body"'), "utf-8"
    )
    assert (
        command("export", "b.jsonl", "--text-field", "body", "--tokenizer", "tokenizer.json", "-o", "out")[0]
        == 0
    )
    assert command("verify", "out", "--corpus", "b.jsonl")[0] == 0
    assert command("verify", "out", "--corpus", "a.jsonl", "--text-field", "text")[0] == 0


@pytest.mark.parametrize(
    "line",
    [
        "inspect shards --split gpt2",
        "verify shards --text-field body",
        "compare tokenizer.json --corpus a.jsonl --split none",
        "compare tokenizer.json --corpus a.jsonl --val-docs 2 --max-bytes 1k",
    ],
)
def test_a_flag_with_no_effect_is_a_usage_error(command, folder, line):
    status, _, err = command(*line.split())
    assert status == 2 and err.startswith("Usage:")
