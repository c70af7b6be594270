"""The readers of shard folders, in every format, with and without a manifest."""

import contextlib
import json
import shutil
from pathlib import Path

import bese
from bese.formats.shard_formats import SHARD_FORMATS
from bese.reports.inspection import describe_shards, shards_as_text
from tests.fuzz.mutations import mutate
from tests.support import prose, read_corpus

TOKENIZER = Path(__file__).parents[1] / "fixtures/tokenizers/bytes.json"
DOCUMENTS = prose(6, words=12)
EXPECTED = [text.encode() for text in DOCUMENTS]


def export_each_format(folder):
    for name in SHARD_FORMATS:
        sizes = {"shard_tokens": 150} if name in ("golf", "llmc", "datatrove") else {}
        bese.export(DOCUMENTS, TOKENIZER, folder / name, 2, 1, shard_format=name, **sizes)
    return [folder / name for name in SHARD_FORMATS]


def damage_one_file(rng, export, place):
    shutil.copytree(export, place, dirs_exist_ok=True)
    file = rng.choice(sorted(path for path in place.rglob("*") if path.is_file()))
    if (place / "manifest.json").exists() and rng.randrange(3) == 0:
        file = place / "manifest.json"
    file.write_bytes(mutate(rng, file.read_bytes()))
    return file


def read_every_way(folder, **tokenizer):
    """Return whether `verify` passes the folder, and the documents that it decodes to, or None."""
    passes, documents = False, None
    with contextlib.suppress(bese.InputError):
        shards_as_text(describe_shards(folder))
    with contextlib.suppress(bese.InputError):
        json.dumps(bese.verify(folder, threads=1, **tokenizer).to_dict())
    with contextlib.suppress(bese.InputError):
        report = bese.verify(folder, DOCUMENTS, threads=1, strict=True, **tokenizer)
        passes = report.ok and bool(report.to_text())
    with contextlib.suppress(bese.InputError):
        documents = read_corpus(folder, source_tokenizer=str(tokenizer.get("tokenizer", "")))
    return passes, documents


def shards(folder):
    """The manifest has a checksum of every file, so no damage may give another text."""
    exports = export_each_format(folder)
    assert all(read_every_way(export) == (True, EXPECTED) for export in exports)

    def try_case(rng, place):
        damage_one_file(rng, rng.choice(exports), place)
        passes, documents = read_every_way(place)
        assert documents in (EXPECTED, None)
        if not passes:
            raise bese.InputError("verify has refused it")

    return try_case


def foreign_shards(folder):
    """Damage may give another text, but then `verify` must not pass it as the source's."""
    exports = export_each_format(folder)
    for export in exports:
        for name in "manifest.json", "tokenizer.json", "byte_table.npz":
            (export / name).unlink()
        assert read_every_way(export, tokenizer=TOKENIZER) == (True, EXPECTED)

    def try_case(rng, place):
        damage_one_file(rng, rng.choice(exports), place)
        passes, documents = read_every_way(place, tokenizer=TOKENIZER)
        if not passes:
            raise bese.InputError("verify has refused it")
        # A token budget may have ended the training split, even inside a document.
        assert documents is None or b"\0".join(EXPECTED).startswith(b"\0".join(documents))

    return try_case


SHARD_TARGETS = {target.__name__: target for target in (shards, foreign_shards)}
