"""A rank file names neither its split nor its special tokens, so the published ones are known by content.

The facts come from tiktoken's `openai_public.py` and from Meta's llama-models.
"""

import hashlib
from typing import NamedTuple


class KnownRanks(NamedTuple):
    name: str
    split: str
    special_ids: dict[str, int]  # The keys are names, and a token's text is `<|name|>`.
    bos: str = "endoftext"
    eos: str = "endoftext"


def _numbered(first_id: int, *names: str) -> dict[str, int]:
    return {name: token for token, name in enumerate(names, first_id)}


def _reserved(kind: str, start: int, stop: int) -> list[str]:
    return [f"{kind}reserved_special_token_{number}" for number in range(start, stop)]


_FIM = ("fim_prefix", "fim_middle", "fim_suffix")
_META_MARKS = ("begin_of_text", "end_of_text")
_LLAMA_3_NAMES = (
    *_META_MARKS, *_reserved("", 0, 2), "finetune_right_pad_id", "step_id", "start_header_id",
    "end_header_id", "eom_id", "eot_id", "python_tag", "image", *_reserved("", 2, 246),
)  # fmt: skip
_LLAMA_4_NAMES = (
    *_META_MARKS, *_FIM, "header_start", "header_end", "eom", "eot", "step",
    *_reserved("text_post_train_", 0, 6), "python_start", "python_end", "finetune_right_pad",
    *_reserved("text_post_train_", 8, 69), "image_start", "image_end", *_reserved("vision_", 0, 2),
    "tile_x_separator", "tile_y_separator", *_reserved("vision_", 2, 6), "image", *_reserved("vision_", 6, 7),
    "patch", *_reserved("vision_", 7, 1048), *_reserved("reasoning_", 0, 8),
    "reasoning_thinking_start", "reasoning_thinking_end", *_reserved("", 0, 904),
)  # fmt: skip

# Each key is the first 12 digits of the file's SHA-256.
KNOWN_RANKS = {
    "306cd27f03c1": KnownRanks("r50k", "gpt2", {"endoftext": 50256}),
    "94b5ca7dff4d": KnownRanks("p50k", "gpt2", {"endoftext": 50256}),
    "223921b76ee9": KnownRanks(
        "cl100k", "cl100k", _numbered(100257, "endoftext", *_FIM) | {"endofprompt": 100276}
    ),
    "446a9538cb6c": KnownRanks("o200k", "o200k", {"endoftext": 199999, "endofprompt": 200018}),
    "82e9d31979e9": KnownRanks("Llama 3", "llama3", _numbered(128000, *_LLAMA_3_NAMES), *_META_MARKS),
    "d0bdbaf59b07": KnownRanks("Llama 4", "o200k", _numbered(200000, *_LLAMA_4_NAMES), *_META_MARKS),
}


def recognise(content: bytes) -> KnownRanks | None:
    """Return the facts of a published file, or None. Line ends and spacing are ignored, as editors vary."""
    if known := _look_up(content):
        return known
    words = content.split()
    return _look_up(b"\n".join(map(b" ".join, zip(words[::2], words[1::2], strict=False))) + b"\n")


def _look_up(content: bytes) -> KnownRanks | None:
    return KNOWN_RANKS.get(hashlib.sha256(content).hexdigest()[:12])
