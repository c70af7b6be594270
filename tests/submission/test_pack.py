import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean, stdev
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

import bese
from bese.cli.main import cli
from bese.errors import InputError, visible
from bese.formats.run import load_run_summary
from bese.submission import check_record, pack_record
from tests.gpt.toy import ROOT, environment, train_tiny, write_dataset
from tests.submission.entries import findings
from tests.support import prose, with_bos, write_jsonl, write_shard

FIELD = "page's\n```\n\x1b body"  # The README must get this through Markdown and the shell.


def write_corpus(path, seed):
    chance, words = random.Random(seed), ["The", "cat", "sat", "on", "a", "mat.", "Café", "\n"]
    documents = [" ".join(chance.choices(words, k=40)) for _ in range(30)]
    path.write_text("".join(json.dumps({FIELD: text}) + "\n" for text in documents))
    return documents


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    """Two seeds, from text to a packed record."""
    home = tmp_path_factory.mktemp("entry")
    corpus, shards, record = home / "corpus.jsonl", home / "shards", home / "2026-01-02_Tiny"
    documents = write_corpus(corpus, seed=0)
    tokenizer = bese.train(documents[3:], vocab_size=50, alphabet="bese-lossless")
    read = bese.ReadOptions(text_field=FIELD)  # the README must repeat this, and the token budget
    bese.export(corpus, tokenizer, shards, val_docs=3, max_tokens=2000, shard_tokens=900, read=read)
    runs = [train_tiny(home / f"run{seed}", data_path=shards, seed=seed, eval_stride=8) for seed in (1, 2)]
    folders = [run.folder for run in runs]
    pack_record(folders, record, corpus=[corpus], author="An entrant")
    val_bytes = len("".join(documents[:3]).encode())
    return SimpleNamespace(
        corpus=corpus, shards=shards, runs=runs, folders=folders, record=record, val_bytes=val_bytes
    )


def test_the_record_holds_its_files_and_states_mean_and_spread(entry):
    assert {path.name for path in entry.record.iterdir()} == {
        *("README.md", "submission.json", "requirements.txt", "train_gpt.py", "tokenizer.json"),
        *("train_gpt_source.py", "train_seed1.log", "train_seed2.log"),
    }
    submission = json.loads((entry.record / "submission.json").read_text())
    scores = [run.val_bpb for run in entry.runs]
    assert submission["val_bpb"] == pytest.approx(fmean(scores), abs=1e-8)
    assert submission["val_bpb_std"] == pytest.approx(stdev(scores), abs=1e-8)
    assert submission["bytes_code"] == (entry.record / "train_gpt.py").stat().st_size
    assert (submission["name"], submission["val_source_bytes"]) == ("Tiny", entry.val_bytes)
    readme = (entry.record / "README.md").read_text(encoding="utf-8")
    assert "not leaderboard scores" in readme
    assert f"{entry.val_bytes:,}" in readme.partition("## Byte accounting")[2]


def test_the_record_passes_its_check_and_names_no_local_path(entry):
    report = check_record(entry.record).to_dict()
    assert (report["problems"], report["warnings"], report["implied_bytes"]) == ([], [], entry.val_bytes)
    home = str(entry.record.parent).encode()
    assert [path.name for path in entry.record.iterdir() if home in path.read_bytes()] == []


def follow_readme(record, corpus, folder, blocks=2):
    """Run the README's blocks of commands in a copy of the record, and return the last line printed."""
    shutil.copytree(record, folder)
    tokens = MarkdownIt().parse((folder / "README.md").read_text("utf-8"))
    commands = "".join([token.content for token in tokens if token.type == "fence"][:blocks])
    commands = commands.replace("pip install", "test").replace("in 1 2;", "in 2;")
    commands = commands.replace("bese export CORPUS", "python -m bese export $CORPUS")
    commands = commands.replace("=VALIDATION", "=../validation.jsonl")
    env = environment(corpus=corpus, device="cpu", threads=1)
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    done = subprocess.run(["sh", "-ec", commands], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def shard_files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.bin")}


def test_the_readmes_commands_give_the_same_shards_and_score(entry, tmp_path):
    last_line = follow_readme(entry.record, entry.corpus, tmp_path / "record")
    assert last_line == (entry.record / "train_seed2.log").read_text().splitlines()[-1]
    assert shard_files(tmp_path / "record/shards") == shard_files(entry.shards)


@pytest.mark.parametrize("kind", ["our case", "our caseops", "the record's caseops", "the record's none"])
def test_the_readme_repeats_an_export_with_a_transform(tmp_path, request, kind):
    documents, transform = write_corpus(tmp_path / "corpus.jsonl", seed=0), kind.split()[-1]
    if kind.startswith("our"):
        tokenizer = bese.train(documents[3:], vocab_size=280, transform=transform)
    else:
        model = request.getfixturevalue("test_data") / "sentencepiece/fineweb_8192_caseops.model"
        tokenizer = bese.load(model, transform=transform)
    read = bese.ReadOptions(text_field=FIELD)
    bese.export(tmp_path / "corpus.jsonl", tokenizer, tmp_path / "first", val_docs=3, prefix="own", read=read)
    run = train_tiny(tmp_path / "run", data_path=tmp_path / "first", iterations=1)
    record = pack_record([run.folder], tmp_path / "record", corpus=[tmp_path / "corpus.jsonl"], author="A")
    assert check_record(record).ok
    follow_readme(record, tmp_path / "corpus.jsonl", tmp_path / "copy", blocks=1)
    shards = shard_files(tmp_path / "copy/shards")
    assert shards == shard_files(tmp_path / "first")
    assert ("own_val_bytes_000000.bin" in shards) == (transform == "caseops")


def test_a_plain_export_is_repeated_with_no_other_option(entry, tmp_path):
    bese.export(["The cat sat.", "A mat. " * 50], entry.shards / "tokenizer.json", tmp_path / "s", val_docs=1)
    run = train_tiny(tmp_path / "run", data_path=tmp_path / "s")
    record = pack_record([run.folder], tmp_path / "record", author="A")
    assert "tokenizer.json --val-docs=1 -o shards" in (record / "README.md").read_text(encoding="utf-8")


def test_the_author_comes_from_git_or_must_be_given(entry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    with pytest.raises(InputError, match="--author"):
        pack_record(entry.folders, "record")
    (tmp_path / "gitconfig").write_text("[user]\nname = From the configuration\n")
    pack_record(entry.folders, "record")
    assert json.loads((tmp_path / "record/submission.json").read_text())["author"] == "From the configuration"


def test_shards_that_are_not_the_corpus_are_not_packed(entry, tmp_path):
    write_corpus(tmp_path / "other.jsonl", seed=1)
    arguments = [
        entry.folders[0],
        "-o",
        tmp_path / "record",
        "--corpus",
        tmp_path / "other.jsonl",
        "--author",
        "A",
    ]
    done = CliRunner().invoke(cli, ["record", "pack", *map(str, arguments)])
    assert (done.exit_code, "byte accounting fails" in done.stderr) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["other.jsonl"]


def test_runs_that_do_not_belong_together_are_refused(entry, tmp_path):
    first = entry.folders[0]
    other = train_tiny(tmp_path / "other", data_path=entry.shards, seed=3).folder
    edited = shutil.copytree(first, tmp_path / "edited")
    (edited / "train_gpt.py").write_text("pass\n")
    for runs, message in [
        ([first, other], "in EVAL_STRIDE"),
        ([first, first], "seed 1 is given twice"),
        ([edited], "changed after the run"),
        ([entry.shards], "not a finished run"),
    ]:
        with pytest.raises(InputError, match=message):
            pack_record(runs, tmp_path / "record", author="A")
    with pytest.raises(InputError, match="there already"):
        pack_record([first], edited, author="A")
    assert not (tmp_path / "record").exists()


def test_a_lossy_run_on_bare_shards_says_so_everywhere(tmp_path):
    run = train_tiny(tmp_path / "run", **write_dataset(tmp_path / "shards"))
    record = pack_record([run.folder], tmp_path / "record", author="A")
    for name in "README.md", "submission.json", "train_seed1337.log":
        assert "LOSSY" in (record / name).read_text(encoding="utf-8")
    assert "not verified against the source" in (record / "README.md").read_text(encoding="utf-8")
    assert [warning["code"] for warning in check_record(record).to_dict()["warnings"]] == ["lossy"]


def test_the_check_notices_an_edit_to_either_form_of_the_code(entry, tmp_path):
    assert check_record(entry.record).has("ok", "source")
    source, script = ((entry.record / name).read_bytes() for name in ("train_gpt_source.py", "train_gpt.py"))
    for index, (name, content) in enumerate(
        [
            ("train_gpt_source.py", source.replace(b"SIZE_CAP_BYTES = 16", b"SIZE_CAP_BYTES = 17")),
            ("train_gpt.py", script + b"print()\n"),
            ("train_gpt.py", b"print()\n"),
        ]
    ):
        record = shutil.copytree(entry.record, tmp_path / str(index))
        (record / name).write_bytes(content)
        assert check_record(record).has("failed", "source")


def test_a_run_with_no_readable_source_gets_it_back(entry, tmp_path, monkeypatch):
    """A run that was started from the packed file alone is such a run."""
    run = shutil.copytree(entry.folders[0], tmp_path / "run")
    (run / "train_gpt_source.py").unlink()
    record = pack_record([run], tmp_path / "same", author="A")
    assert (record / "train_gpt_source.py").read_bytes() == (
        entry.record / "train_gpt_source.py"
    ).read_bytes()
    monkeypatch.setattr("bese.submission.shipped_code.build_source", lambda model: b"another = 'version'")
    assert check_record(pack_record([run], tmp_path / "other", author="A")).has("ok", "source")
    (run / "train_gpt_source.py").write_text("edited = True")
    with pytest.raises(InputError, match="is not the source of"):
        pack_record([run], tmp_path / "refused", author="A")


def test_a_script_of_packed_format_1_is_measured_and_its_source_is_unchecked(entry, tmp_path):
    record, frozen = shutil.copytree(entry.record, tmp_path / "record"), ROOT / "tests/fixtures/packed_script"
    shutil.copy(frozen / "format1.txt", record / "train_gpt.py")
    shutil.copy(frozen / "source.txt", record / "train_gpt_source.py")
    report, model_bytes = check_record(record), max(run.summary.artifact_bytes for run in entry.runs)
    assert report.ok and report.has("unchecked", "source") and not report.has("ok", "source")
    assert report.bytes_total == (frozen / "format1.txt").stat().st_size + model_bytes


def test_the_requirements_keep_the_torch_that_is_installed(entry):
    lines = (entry.record / "requirements.txt").read_text().splitlines()
    assert lines[0].startswith("torch>=2.9  #") and f"numpy=={np.__version__}" in lines


@pytest.mark.parametrize(
    "text", ["\x1b[2J\x9b<script>x</script>", "One\n\n# Fake\n---", "1. [a](b) `c` #", "\udcff"]
)
def test_the_entrants_text_stays_text(entry, tmp_path, text):
    record = pack_record(entry.folders[:1], tmp_path / "record", name=text, blurb=text, author=text)
    readme, submission = ((record / name).read_text("utf-8") for name in ("README.md", "submission.json"))
    assert (readme + submission).replace("\n", "").isprintable()
    assert {json.loads(submission)[key] for key in ("name", "blurb", "author")} == {text}
    tokens = MarkdownIt().parse(readme)[:7]
    assert [token.tag for token in tokens] == ["h1", "", "h1", "p", "", "p", "p"]
    for inline in tokens[1], tokens[4]:
        assert [(child.type, child.content) for child in inline.children] == [
            ("text", visible(" ".join(text.split())))
        ]
    assert tokens[6].map[0] == 4  # The results follow at once.


def test_an_output_below_a_file_is_bad_input(entry, tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(InputError, match="cannot write the record"):
        pack_record(entry.folders, tmp_path / "file/record", author="A", corpus=None)


def test_shards_that_changed_late_in_the_training_split_are_refused(tmp_path):
    data = write_dataset(tmp_path / "shards")
    shard = sorted((tmp_path / "shards").glob("*train*.bin"))[-1]
    tokens = np.fromfile(shard, np.uint16)
    run = train_tiny(tmp_path / "run", **data)
    moved = shutil.move(tmp_path / "shards", tmp_path / "moved")
    pack_record([run.folder], tmp_path / "record", author="A", data_path=moved)
    tokens[-100:] = tokens[-100:][::-1].copy()
    tokens.tofile(moved / shard.name)
    with pytest.raises(InputError, match="not the shards that the runs used"):
        pack_record([run.folder], tmp_path / "refused", author="A", data_path=moved)


def test_a_run_of_the_first_release_is_packed_with_its_plain_script(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/gpt/int8", tmp_path / "run")
    summary = load_run_summary(run)
    (run / "train_gpt.py").write_bytes(b"#" * summary.code_bytes)
    (run / "train.log").write_text(f"final val_loss:{summary.score.val_loss} val_bpb:{summary.score.val_bpb}")
    record = pack_record([run], tmp_path / "record", author="A", data_path=ROOT / "tests/fixtures/gpt/shards")
    assert check_record(record).has("ok", "claims") and not (record / "train_gpt_source.py").exists()


def test_trained_starting_weights_are_declared_and_kept_off_the_record_track(entry, tmp_path):
    run = train_tiny(tmp_path / "run", data_path=entry.shards, init_from=entry.folders[0], iterations=1)
    with pytest.raises(InputError, match="INIT_FROM"):
        pack_record([run.folder], tmp_path / "track_10min_16mb/record", author="A")
    with (run.folder / "train.log").open("a") as log:  # 0.2 logged the whole path.
        log.write(f"settings: INIT_FROM={entry.folders[0]} SMEAR=1\n")
    record = pack_record([run.folder], tmp_path / "record", author="A")
    assert "started from trained weights" in (record / "README.md").read_text("utf-8")
    assert "INIT_FROM=run1 SMEAR=1" in (record / "train_seed1337.log").read_text("utf-8")
    assert not any(bytes(entry.folders[0].parent) in path.read_bytes() for path in record.iterdir())


def test_a_record_is_on_the_disk_before_it_gets_its_name(entry, tmp_path, monkeypatch):
    synced = {}
    monkeypatch.setattr("os.fsync", lambda file: synced.update({os.fstat(file).st_ino: record.exists()}))
    pack_record(entry.folders[:1], record := tmp_path / "record", author="A")
    assert not any(synced[path.stat().st_ino] for path in [record, *record.iterdir()])
    assert synced[tmp_path.stat().st_ino]


def test_the_readme_repeats_a_mixture_that_was_exported_beside_its_tokenizer(tokenizer, tmp_path, command):
    texts = prose(64, seed=3)
    parts = {"validation": texts[:4], "first": texts[4:34] + texts[:6], "second": texts[34:]}
    val, *sources = (write_jsonl(tmp_path / f"{name}.jsonl", part) for name, part in parts.items())
    tokenizer.save(file := tmp_path / "shards/tokenizer.json")
    options = {"val_corpus": val, "weights": [3, 1], "shuffle": 0, "dedup": True, "shard_format": "llmc"}
    bese.export(sources, file, file.parent, **options)
    run = train_tiny(tmp_path / "run", data_path=file.parent, iterations=1)
    pack = ["record", "pack", run.folder, "--author", "A", "-o", tmp_path / "record"]
    pack += [word for source in sources for word in ("--corpus", source)]
    status, _, err = command(*pack)
    assert status == 2 and "--val-corpus" in err
    assert command(*pack, "--val-corpus", val)[0] == 0
    follow_readme(tmp_path / "record", " ".join(map(str, sources)), tmp_path / "copy", blocks=1)
    assert shard_files(tmp_path / "copy/shards") == shard_files(file.parent)


@pytest.mark.parametrize("has_corpus", [True, False])
def test_a_leak_is_not_packed(tokenizer, documents, tmp_path, command, has_corpus):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", [*documents, f"Seen before: {documents[1]}"])
    bese.export(corpus, tokenizer, tmp_path / "shards", val_docs=3, leaks="keep")
    run = train_tiny(tmp_path / "run", data_path=tmp_path / "shards", iterations=1)
    pack = ["record", "pack", run.folder, "--author", "A", "-o", tmp_path / "record"]
    status, _, err = command(*pack, *["--corpus", corpus] * has_corpus)
    assert status == 1 and "validation_in_training" in err and not (tmp_path / "record").exists()
    status, out, _ = command(*pack, "--dry-run")
    assert status == 1 and "failed    leak" in out and not (tmp_path / "record").exists()


def test_a_leak_in_shards_with_no_manifest_is_not_packed(tmp_path):
    data = write_dataset(tmp_path / "shards")
    tokenizer, texts = bese.load(data["tokenizer_path"]), prose(9)
    for name, part in ("val_000000", texts[:2]), ("train_000000", texts[2:]), ("train_000001", texts[1:2]):
        write_shard(tmp_path / f"shards/fineweb_{name}.bin", with_bos(tokenizer, part))
    run = train_tiny(tmp_path / "run", **data, iterations=1)
    with pytest.raises(bese.submission.AccountingError, match="validation text was trained on"):
        pack_record([run.folder], tmp_path / "record", author="A")


def test_leaks_that_were_allowed_but_not_found_only_warn(tokenizer, documents, tmp_path):
    bese.export(documents, tokenizer, tmp_path / "shards", val_docs=3, leaks="keep")
    run = train_tiny(tmp_path / "run", data_path=tmp_path / "shards", iterations=1)
    report = check_record(pack_record([run.folder], tmp_path / "record", author="A"))
    assert report.ok and "leaks kept" in findings(report, "warning")


def test_a_leak_that_an_older_pack_let_through_fails_the_check(entry, tmp_path):
    readme = shutil.copytree(entry.record, tmp_path / "record") / "README.md"
    readme.write_text(readme.read_text("utf-8").replace("shards: none found", "shards: at least 3"), "utf-8")
    assert "at least 3 validation documents" in findings(check_record(readme.parent), "failed")


def test_a_run_with_only_a_sidecar_is_packed_and_repeats(tokenizer, documents, tmp_path):
    shards, lengths = tmp_path / "bare", tokenizer.byte_table().base_bytes
    write_shard(shards / "fineweb_val_000000.bin", with_bos(tokenizer, documents[:3]))
    write_shard(shards / "fineweb_val_bytes_000000.bin", lengths[with_bos(tokenizer, documents[:3])])
    write_shard(shards / "fineweb_train_000000.bin", with_bos(tokenizer, documents[3:]))
    run = train_tiny(
        tmp_path / "run", data_path=shards, vocab_size=320, bos_id=tokenizer.bos_id, iterations=1
    )
    corpus = write_jsonl(tmp_path / "corpus.jsonl", documents)
    record = pack_record([run.folder], tmp_path / "record", author="A", corpus=str(corpus))
    shutil.copytree(shards, record / "shards")
    assert (
        follow_readme(record, "", tmp_path / "copy")
        == (run.folder / "train.log").read_text().splitlines()[-1]
    )
