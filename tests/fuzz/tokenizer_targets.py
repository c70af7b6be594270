"""The readers of tokenizer files. A foreign file must give its own library's ids, or be refused."""

import base64
import contextlib
import json
from pathlib import Path

import sentencepiece
import tokenizers
from click.testing import CliRunner
from sentencepiece import sentencepiece_model_pb2

import bese
from bese.cli import convert
from bese.reports.inspection import describe_tokenizer
from bpe_fast.split import SPLITS
from tests.fuzz.mutations import mutate, mutate_bytes
from tests.support import prose

FROZEN = Path(__file__).parents[1] / "fixtures/tokenizers"
TEXT = " ".join(prose(2, seed=5, words=20)) + " THE Zebra's ☃\t\r\n"


def exercise(path, content=None, split=None):
    """Load a tokenizer and use all of it. Return it with its ids for the text."""
    if content is not None:
        path.write_bytes(content)
    tokenizer = bese.load(path, split=split)
    ids = tokenizer.encode(TEXT)
    assert all(0 <= token < tokenizer.vocab_size for token in ids)
    decoded = tokenizer.decode(ids)
    assert decoded == TEXT or not tokenizer.lossless
    tokenizer.decode_bytes(range(min(tokenizer.vocab_size, 1000)))
    assert len(tokenizer.byte_table().base_bytes) == tokenizer.vocab_size
    json.dumps(describe_tokenizer(tokenizer))
    return tokenizer, ids


def own_tokenizer(folder):
    samples = [path.read_bytes() for path in sorted(FROZEN.glob("*.json"))]
    for sample in samples:
        exercise(folder / "a.json", sample)

    def try_case(rng, place):
        tokenizer, ids = exercise(place / "a.json", mutate(rng, rng.choice(samples)))
        tokenizer.save(place / "saved.json")
        assert bese.load(place / "saved.json").encode(TEXT) == ids

    return try_case


def sentence_piece(folder):
    records = [json.loads((FROZEN / f"{name}.json").read_bytes()) for name in ("sp-bpe", "unigram")]
    samples = [base64.b64decode(record["proto"]) for record in records]

    def check(path, content):
        ids = exercise(path, content)[1]
        try:
            library = sentencepiece.SentencePieceProcessor(model_proto=content)
        except (RuntimeError, ValueError):  # A file that only we can read has no ids to compare.
            return
        assert ids == library.encode(TEXT)

    for sample in samples:
        check(folder / "a.model", sample)

    def try_case(rng, place):
        sample = rng.choice(samples)
        check(place / "a.model", (mutate_fields if rng.randrange(4) else mutate_bytes)(rng, sample))

    return try_case


def mutate_fields(rng, content):
    """Damage a SentencePiece model in a way that leaves it a valid protocol buffer."""
    model = sentencepiece_model_pb2.ModelProto.FromString(content)
    message = rng.choice(
        [
            model.trainer_spec,
            model.normalizer_spec,
            *rng.sample(list(model.pieces), 2),
            model.pieces[rng.randrange(4)],
        ]
    )
    kinds = {bool: [True, False], int: [-1, 0, 1, 2, 5, 10**6], float: [0.0, -1e30, float("nan"), 7.0]}
    kinds[str] = [
        "",
        " ",
        "\u2581",
        "a",
        "e\u2581e",
        "<0x41>",
        "<s>",
        "e" * 300,
        rng.choice(model.pieces).piece,
    ]
    field = rng.choice([field for field in message.DESCRIPTOR.fields if type(field.default_value) in kinds])
    values = list(field.enum_type.values_by_number) if field.enum_type else kinds[type(field.default_value)]
    with contextlib.suppress(ValueError):  # The field is unsigned.
        setattr(message, field.name, rng.choice(values))
    return model.SerializeToString()


def converted(folder, name, kind):
    arguments = [FROZEN / f"{name}.json", "--to", kind, "-o", folder / "converted"]
    assert CliRunner().invoke(convert.command, list(map(str, arguments))).exit_code == 0
    return (folder / "converted").read_bytes()


def hugging_face(folder):
    samples = [converted(folder, name, "hf") for name in ("bytes", "cl100k")]
    record = json.loads(samples[0])
    added = record["added_tokens"][-1] | {"content": "Zebra", "special": False, "lstrip": True}
    added["id"] = bese.load(FROZEN / "bytes.json").vocab_size
    for normalizer in "NFC", "Lowercase":  # Our stages run the first, and the library runs the second.
        changes = {"normalizer": {"type": normalizer}, "added_tokens": [*record["added_tokens"], added]}
        samples.append(json.dumps(record | changes).encode())

    def check(path, content):
        tokenizer = exercise(path, content)[0]
        try:
            library = tokenizers.Tokenizer.from_str(content.decode()).compile()
            expected = library.encode(TEXT, add_special_tokens=False).ids
        except BaseException:  # The library panics, or is stricter. Then it has no ids to compare.
            assert content not in samples
            return
        assert tokenizer.encode(TEXT, special_text="token") == list(expected)

    for sample in samples:
        check(folder / "tokenizer.json", sample)
    return lambda rng, place: check(place / "tokenizer.json", mutate(rng, rng.choice(samples)))


def rank_file(folder):
    lines = converted(folder, "bytes", "tiktoken").splitlines(keepends=True)
    exercise(folder / "a.tiktoken", b"".join(lines), "gpt2")

    def try_case(rng, place):
        damaged, at = lines.copy(), rng.choice([rng.randrange(len(lines)), rng.randrange(256, len(lines))])
        token, rank = lines[at].split()
        other_token, other_rank = rng.choice(lines).split()
        new_token = base64.b64encode(mutate_bytes(rng, base64.b64decode(token)))
        changes = [new_token + b" " + rank, other_token + b" " + rank, token + b" " + other_rank, b""]
        damaged[at] = rng.choice([*changes, mutate_bytes(rng, lines[at].strip())]) + b"\n"
        exercise(place / "a.tiktoken", b"".join(damaged), "gpt2")

    return try_case


def model_folder(folder):
    """A folder holds either vocab.json with merges.txt and their settings, or a Tekken file."""
    record = json.loads(converted(folder, "bytes", "hf"))
    merges = (merge if isinstance(merge, str) else " ".join(merge) for merge in record["model"]["merges"])
    added = {str(token.pop("id")): token for token in record["added_tokens"]}
    settings = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": False, "added_tokens_decoder": added}
    settings |= {"bos_token": record["added_tokens"][0]["content"], "eos_token": record["added_tokens"][0]}
    gpt2 = {
        "vocab.json": json.dumps(record["model"]["vocab"]),
        "merges.txt": "\n".join(["#version: 0.2", *merges]),
        "tokenizer_config.json": json.dumps(settings),
    }
    rows = [line.split() for line in converted(folder, "bytes", "tiktoken").decode().splitlines()]
    config = {
        "pattern": SPLITS["tekken"].pattern,
        "default_vocab_size": len(rows) + 3,
        "default_num_special_tokens": 3,
    }
    vocabulary = [{"rank": rank, "token_bytes": token} for rank, (token, _) in enumerate(rows)]
    specials = [{"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>"])]
    tekken = {"tekken.json": json.dumps({"config": config, "vocab": vocabulary, "special_tokens": specials})}

    def save(files, place):
        place.mkdir(exist_ok=True)
        for name, text in files.items():
            (place / name).write_text(text, "utf-8")
        return place

    exercise(save(gpt2, folder / "gpt2"))
    exercise(save(tekken, folder / "tekken"))

    def try_case(rng, place):
        files = rng.choice([gpt2, gpt2, tekken])
        file = save(files, place) / rng.choice(list(files))
        file.write_bytes(mutate(rng, file.read_bytes()))
        exercise(place)

    return try_case


TOKENIZER_TARGETS = {
    target.__name__: target
    for target in (own_tokenizer, sentence_piece, hugging_face, rank_file, model_folder)
}
