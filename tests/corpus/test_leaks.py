"""The exporter's and the verifier's leak scans, against the definition worked out by brute force."""

import random

import pytest

from bese.corpus.leaks import STEPS, LeakFinder
from bese.verifier.leaks import ValidationText
from bpe_fast import Batch

FUZZ_PAIRS = 2000


def covered(text, other):
    runs = {other[at : at + 64] for at in range(len(other) - 63)}
    starts = [at for at in range(len(text) - 63) if text[at : at + 64] in runs]
    return len({place for at in starts for place in range(at, at + 64)})


def is_leak(text, held_out):
    trimmed = text.decode(errors="surrogateescape").strip()
    if trimmed and trimmed == held_out.decode(errors="surrogateescape").strip():
        return True
    shorter = min(len(text), len(held_out))
    return shorter >= 200 and 2 * min(covered(text, held_out), covered(held_out, text)) >= shorter


def found_by_both(validation, training):
    validation, training = Batch.of(validation), Batch.of(training)
    by_verifier = set(ValidationText(validation).find_leaks(training)[:, 0].tolist())
    return LeakFinder(validation)(training).tolist(), [at in by_verifier for at in range(training.texts)]


def patchwork(rng, text):
    """Join stretches of the text, which often are near 64 bytes or half of it, with noise between them."""
    parts, at = [rng.randbytes(rng.choice([0, 0, 5, 400]))], rng.randrange(len(text) // 3 + 1)
    while at < len(text) and rng.random() < 0.9:
        length = rng.choice([63, 64, 65, rng.randrange(300), len(text) // 2])
        parts += [text[at : at + length], rng.randbytes(rng.choice([1, 1, 30]))]
        at += length + rng.choice([1, 60])
    return b"".join(parts)


@pytest.mark.parametrize("steps", STEPS)
def test_both_scans_follow_the_definition(steps, monkeypatch):
    monkeypatch.setattr("bese.corpus.leaks.STEPS", [steps])
    rng = random.Random(steps[0])
    validation = [rng.randbytes(rng.choice([50, 199, 200, 201, 500, 1500])) for _ in range(200)]
    training = [patchwork(rng, text) for text in validation]
    expected = list(map(is_leak, training, validation))
    assert 30 < sum(expected) < 170
    assert found_by_both(validation, training) == (expected, expected)


def test_white_space_at_the_ends_is_ignored_and_an_empty_document_is_no_leak():
    spaces = [chr(code) for code in range(0x3001) if chr(code).isspace()]
    training = [f"{space}né{space * 2}".encode() for space in spaces]
    others = [b"", b" \n", "n é".encode(), "né\u200b".encode(), "Né".encode()]
    expected = [True] * len(spaces) + [False] * len(others)
    assert found_by_both(["\tné".encode(), b"", b" "], training + others) == (expected, expected)


@pytest.mark.parametrize("corpus", ["web", "multilingual"])
def test_copies_that_were_edited_cut_or_wrapped_are_found_and_quotations_are_not(corpus, request):
    rng = random.Random(0)
    texts = [text for text in request.getfixturevalue(corpus)[:4000] if len(text.encode()) > 900]
    validation = rng.sample(texts, 100)

    def edited(text):
        characters = list(text)
        for _ in range(len(text.encode()) // 400):
            characters[rng.randrange(len(text))] = "#"
        return "".join(characters)

    def wrapped(text):
        return rng.randbytes(2000).hex() + text + rng.randbytes(2000).hex()

    copies = [
        change(text).encode()
        for text in validation
        for change in (edited, wrapped, lambda text: text[len(text) // 3 :])
    ]
    validation = [text.encode() for text in validation]
    assert found_by_both(validation, copies) == ([True] * 300, [True] * 300)
    quoting = [rng.randbytes(300) + text[100:250] + rng.randbytes(300) for text in validation]
    assert found_by_both(validation, quoting) == ([False] * 100, [False] * 100)


def test_one_shared_line_counts_once_however_often_a_document_repeats_it():
    rng, rule = random.Random(0), b"\n" + b"-=" * 40 + b"\n"
    validation = [rng.randbytes(300) + rule + rng.randbytes(300)]
    training = [b"".join(rng.randbytes(20) + rule for _ in range(50))]
    assert found_by_both(validation, training) == ([False], [False])


def test_a_copy_of_repetitive_text_is_found():
    validation = [b"the same line again\n" * 500, b"z" * 100_000]
    training = [b"so " + validation[0] + b"and", b"y" + validation[1] + b"y", validation[0][:900] + b"!"]
    assert found_by_both(validation, training) == ([True] * 3, [True] * 3)


def test_the_exporter_drops_whatever_the_verifier_finds_in_repetitive_text():
    rng, found = random.Random(1), 0
    for _ in range(FUZZ_PAIRS):
        units = [rng.choice([b"-", b"= ", b"ha ", rng.randbytes(rng.choice([7, 40, 90]))]) for _ in range(2)]

        def text(units=units):
            stretches = (
                (rng.choice(units) * 300)[rng.randrange(9) : rng.randrange(40, 220)]
                for _ in range(rng.randint(1, 4))
            )
            return b"".join(rng.randbytes(rng.choice([0, 3, 70])) + stretch for stretch in stretches)

        [dropped], [reported] = found_by_both([text()], [text()])
        assert dropped or not reported
        found += reported
    assert found > FUZZ_PAIRS / 10
