"""tiktoken and Hugging Face's tokenizers as oracles, and small files for them. These use none of our code."""

import base64
import json
import os
import subprocess
import sys

import pytest
import tiktoken
import tokenizers

PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
UNPRINTABLE = [byte for byte in range(256) if byte not in PRINTABLE]
BYTE_NAMES = [chr(byte if byte in PRINTABLE else 256 + UNPRINTABLE.index(byte)) for byte in range(256)]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
NO_FLAGS = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized", "special"), False)


def byte_level_file(merges=(), added=(), lacking="", model=(), **fields):
    names = [name for name in BYTE_NAMES if name not in lacking] + [left + right for left, right in merges]
    vocab = {name: token for token, name in enumerate(dict.fromkeys(names))}
    return {
        "version": "1.0",
        **dict.fromkeys(("truncation", "padding", "normalizer", "post_processor")),
        "added_tokens": [NO_FLAGS | {"id": token} | entry for token, entry in enumerate(added, len(vocab))],
        "pre_tokenizer": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocab, "merges": [*map(list, merges)], **dict(model)},
    } | fields


def write_json(path, record):
    path.write_text(json.dumps(record))
    return path


def library_ids(file, texts, special_text="text"):
    library = tokenizers.Tokenizer.from_file(str(file)).compile()
    options = {"encode_special_tokens": special_text == "text", "padding": None, "truncation": None}
    return [row.ids for row in library.encode_batch(texts, add_special_tokens=False, **options)]


def run_with_old_library(script, given):
    """Run a script that reads JSON from stdin and prints JSON, with tokenizers 0.23."""
    folder = os.environ.get("BESE_TEST_OLD_TOKENIZERS") or pytest.skip(
        "set BESE_TEST_OLD_TOKENIZERS to a folder that holds tokenizers 0.23, as `make test` does"
    )
    start = f"import json, sys; sys.path.insert(0, {folder!r}); import tokenizers\n"
    check = "assert tokenizers.__version__.startswith('0.23'); given = json.load(sys.stdin)\n"
    command = [sys.executable, "-c", start + check + script]
    done = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def rank_file(ranks):
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())


def tiktoken_encoding(content, pattern, special_tokens=()):
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, content.splitlines())}
    return tiktoken.Encoding(
        "peer", pat_str=pattern, mergeable_ranks=ranks, special_tokens=dict(special_tokens)
    )
