"""Read what a record's submission.json claims."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bese.errors import InputError
from bese.formats.files import read_file, text_encoding
from bese.submission.logs import BEFORE_QUANTIZATION, NOT_OWN_SCORE, Figure

SUBMISSION_NAME = "submission.json"
MAX_LISTED_SEEDS = 200
PLAIN_NUMBER = re.compile(r"\d{1,15}(?:\.\d{1,30})?")
EXPONENT_NUMBER = re.compile(r"\d{1,15}(?:\.\d{1,30})?[eE](?:-\d\d?|\+?0?\d)")
THOUSANDS = re.compile(r"\d{1,3}(?:,\d{3})+")
SEED_NAME = re.compile(r"\D*(\d{1,18})(?:\.0)?(?:[^\d.].*)?")  # such as "42", "seed_42" or "42 (rerun)"
# Entrants spell these keys in several ways. The first spelling is the usual one.
SPELLINGS = {
    "val_bpb": ("val_bpb", "mean_val_bpb", "val_bpb_mean"),
    "val_loss": ("val_loss", "mean_val_loss", "val_loss_mean"),
    "val_bpb_std": ("val_bpb_std", "std_val_bpb"),
    "bytes_total": ("bytes_total", "total_artifact_bytes", "artifact_bytes_max"),
    "bytes_code": ("bytes_code", "code_bytes"),
}
# A key such as results.ttt_val_bpb surely states the entry's score if it is made of these words.
SCORE_WORD = re.compile(
    r"val|validation|bpb|mean|avg|average|final|results?|metrics|scores?|summary|eval|exact|legal|ttt|phased"
    r"|sliding|window|post|quant|quantized|roundtrip|int\d|zlib|\d?seeds?"
)
SEED_KEY = re.compile(r"(?:seed[-_ ]?)?\d{1,18}")
MAX_DEPTH = 4


class StatedScore(NamedTuple):
    key: str
    figure: Figure
    is_sure: bool  # If the key may mean something else, its figure can pass a record but not fail it.


@dataclass(frozen=True)
class ListedSeed:
    """A run that submission.json lists."""

    seed: int | None
    val_bpb: Figure | None
    is_sure: bool = True

    def __str__(self) -> str:
        return "a run" if self.seed is None else f"seed {self.seed}"


@dataclass(frozen=True)
class Claims:
    """A submission's fields. Numbers stay text in them, so that 1.0810 keeps its last place."""

    file_name: str | None = None  # None if the folder has no such file
    fields: dict[str, Any] = field(default_factory=dict)
    listed_seeds: list[ListedSeed] = field(default_factory=list)

    def figure(self, key: str) -> Figure | None:
        figures = (as_figure(self.fields.get(spelling)) for spelling in SPELLINGS.get(key, [key]))
        return next((figure for figure in figures if figure), None)

    def number(self, key: str) -> float | None:
        figure = self.figure(key)
        return figure.value if figure else None

    def stated_scores(self) -> list[StatedScore]:
        """Return the entry's score or, if no key surely states it, each figure that may be it."""
        if figure := self.figure("val_bpb"):
            return [StatedScore("val_bpb", figure, True)]
        scores = _find_scores(self.fields)
        if loss := self.figure("val_loss"):  # One real entry states its val_bpb under this key.
            scores.append(StatedScore("val_loss", loss, False))
        return scores[:1] if scores and scores[0].is_sure else scores


def read_claims(path: Path) -> Claims:
    content = read_file(path, "submission")
    try:
        fields = json.loads(
            content.decode(text_encoding(content)),
            parse_float=str,
            parse_int=str,
            object_pairs_hook=lambda pairs: {key.strip().lower(): value for key, value in pairs},
        )
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: it is not valid JSON ({error}). Mend it and check again.") from None
    if not isinstance(fields, dict):
        raise InputError(f"{path}: it holds no JSON object. Mend it and check again.")
    seeds = _read_listed_seeds(fields)
    if len(seeds) > MAX_LISTED_SEEDS:
        raise InputError(f"{path}: it lists more than {MAX_LISTED_SEEDS} seeds. List only the record's runs.")
    return Claims(path.name, fields, seeds)


def as_figure(value: object) -> Figure | None:
    """Return the number that a text spells, or None for anything else, such as null or "TBD"."""
    text = value.strip() if isinstance(value, str) else ""
    if THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    if EXPONENT_NUMBER.fullmatch(text):
        mantissa, _, exponent = text.lower().partition("e")
        return Figure.parse(mantissa, 10.0 ** int(exponent))
    return Figure.parse(text) if PLAIN_NUMBER.fullmatch(text) else None


def _read_listed_seeds(fields: dict[str, Any]) -> list[ListedSeed]:
    """Return each run that `seed_results` or `seeds` lists, with its score where one is given."""
    seeds, results = fields.get("seeds"), fields.get("seed_results") or _find_seed_results(fields)
    named = _read_listing(seeds)
    if isinstance(results, list):
        # A result that names no seed belongs to the seed at the same place in `seeds`.
        places = [entry.seed for entry in named] if len(named) == len(results) else [None] * len(results)
        scored = [_read_entry(seed, result) for seed, result in zip(places, results, strict=True)]
    else:
        scored = _read_listing(results)
    scored = [entry for entry in scored if entry.val_bpb]
    covered = {entry.seed for entry in scored}
    return scored + [entry for entry in named if entry.seed not in covered]


def _read_listing(listing: object) -> list[ListedSeed]:
    entries = []
    if isinstance(listing, dict):
        entries = [_read_entry(name, result) for name, result in listing.items()]
    elif isinstance(listing, list):
        entries = [
            _read_entry(None, item) if isinstance(item, dict) else _read_entry(item, None) for item in listing
        ]
    return [entry for entry in entries if entry.seed is not None]


def _read_entry(name: object, result: object) -> ListedSeed:
    is_sure, score = True, as_figure(result)
    if isinstance(result, dict):
        name, score = result.get("seed", name), as_figure(result.get("val_bpb"))
        if not score and (found := _find_scores(result)):
            _, score, is_sure = found[0]
    digits = SEED_NAME.fullmatch(str(name)) if isinstance(name, str | int) else None
    return ListedSeed(int(digits[1]) if digits else None, score if score and score.value else None, is_sure)


def _walk(fields: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, object]]:
    """Yield each value with its dotted key, apart from single seeds' results and other entries' figures."""
    for name, value in fields.items():
        if not (SEED_KEY.fullmatch(name) or NOT_OWN_SCORE.search(name) or BEFORE_QUANTIZATION.search(name)):
            yield ".".join((*path, name)), value
            if isinstance(value, dict) and len(path) < MAX_DEPTH:
                yield from _walk(value, (*path, name))


def _find_scores(fields: dict[str, Any]) -> list[StatedScore]:
    """Return the figures whose keys name bits per byte. The sure ones come first, and of those the best."""
    scores = []
    for key, value in _walk(fields):
        if ("bpb" in key or key.endswith("score")) and (figure := as_figure(value)) and figure.value:
            is_sure = "bpb" in key and all(map(SCORE_WORD.fullmatch, re.split(r"[-_. ]+", key)))
            scores.append(StatedScore(key, figure, is_sure))
    return sorted(scores, key=lambda score: (not score.is_sure, score.figure.value))[:MAX_LISTED_SEEDS]


def _find_seed_results(fields: dict[str, Any]) -> object:
    """Return the first value that lists results by seed, under whatever key."""
    for key, value in _walk(fields):
        if not re.search("seed|result|runs", key) or "ablat" in key:
            continue
        if isinstance(value, list) and any(isinstance(item, dict) and "seed" in item for item in value):
            return value
        if isinstance(value, dict):
            by_seed = {name: result for name, result in value.items() if SEED_KEY.fullmatch(name)}
            if by_seed and ("bpb" in key or all(isinstance(result, dict) for result in by_seed.values())):
                return by_seed
    return None
