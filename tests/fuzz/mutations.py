"""Seeded ways to damage a file: as bytes, or as the JSON that it holds."""

import json

EDGES = [0, 1, 2, 127, 128, 255, 256, 65_535, 65_536, 2**21, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1]
FRAGMENTS = [
    *(bytes([byte]) for byte in b'"\\{}[],:; \t\r\n\0\x1b-e\x80\xc0\xff'),
    *(
        b"\\u",
        b"\\ud800",
        b"\\udc00",
        b"\\u0000",
        b"null",
        b"1e999",
        b'"text":',
        b"\xef\xbb\xbf",
        b"\xed\xa0\x80",
    ),
]
VALUES = [
    None,
    True,
    False,
    -1,
    0.5,
    1e300,
    "",
    "a",
    "../a",
    "\0",
    "\x1b[2J",
    "é" * 3000,
    [],
    {},
    [[]],
    *EDGES,
]


def mutate_bytes(rng, content):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        # Headers and footers hold the counts, so they get more than their share.
        edge = min(rng.randrange(48), len(content))
        at = rng.choice([edge, len(content) - edge, *(rng.randint(0, len(content)) for _ in range(3))])
        span, kind = rng.choice([1, 1, 2, 4, 8, 64]), rng.randrange(7)
        if kind == 0:
            content[at : at + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in content[at : at + 1])
        elif kind == 1:
            content[at : at + span] = rng.randbytes(len(content[at : at + span]))
        elif kind == 2:
            width = rng.choice([1, 2, 4, 8])
            number = rng.choice([*EDGES, -1, -2]) % 256**width
            at -= rng.choice([0, at % width])
            content[at : at + width] = number.to_bytes(width, "little")[: len(content) - at]
        elif kind == 3:
            content[at : at + rng.randrange(2)] = rng.choice(FRAGMENTS) * rng.choice([1, 1, 1, 2, 70, 1100])
        elif kind == 4:
            del content[at : at + span]
        elif kind == 5:
            source = rng.randint(0, len(content))
            content[at:at] = content[source : source + span]
        else:
            del content[at:]
    return bytes(content)


def mutate_json(rng, content):
    """Return valid JSON in which one or two values are replaced, removed, repeated or swapped."""
    root = json.loads(content)
    for _ in range(rng.choice([1, 1, 2])):
        parent, key = _pick_place(rng, root)
        if key is None:
            break
        value, kind = parent[key], rng.randrange(6)
        other_parent, other_key = _pick_place(rng, root) if rng.randrange(2) else _pick_place(rng, parent)
        if kind == 0:
            del parent[key]
        elif kind == 1:
            parent[key] = json.loads(json.dumps(other_parent[other_key]))
        elif kind == 2 and isinstance(parent, list):
            parent.insert(rng.randint(0, len(parent)), json.loads(json.dumps(value)))
        elif kind == 2:
            parent[_mutate_text(rng, key)] = parent.pop(key)
        elif kind in (3, 4) and isinstance(value, bool):
            parent[key] = not value
        elif kind in (3, 4) and isinstance(value, int):
            parent[key] = rng.choice([value + 1, value - 1, -value, 2 * value, *EDGES[-5:]])
        elif kind in (3, 4) and isinstance(value, str):
            parent[key] = _mutate_text(rng, value)
        else:
            parent[key] = json.loads(json.dumps(rng.choice(VALUES)))
    return json.dumps(root).encode()


def mutate(rng, content):
    """A parser rejects most damage to JSON's syntax at once, so JSON is mostly damaged in its values."""
    is_json = content.startswith(b"{")
    return mutate_json(rng, content) if is_json and rng.randrange(5) else mutate_bytes(rng, content)


def _mutate_text(rng, text):
    return mutate_bytes(rng, text.encode()).decode(errors="replace")


def _pick_place(rng, container):
    """Walk down at random, so that a short field is as likely as a long list."""
    if not container:
        return container, None
    key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
    child = container[key]
    goes_deeper = isinstance(child, dict | list) and child and rng.randrange(5)
    return _pick_place(rng, child) if goes_deeper else (container, key)
