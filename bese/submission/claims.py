"""Read what a record's submission.json claims."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bese.errors import InputError
from bese.formats.files import read_file, text_encoding
from bese.submission.log_lines import Figure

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


@dataclass(frozen=True)
class ListedSeed:
    """A run that submission.json lists."""

    seed: int | None
    val_bpb: Figure | None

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
    seeds, results = fields.get("seeds"), fields.get("seed_results")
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
    if isinstance(result, dict):
        name, result = result.get("seed", name), result.get("val_bpb", result.get("bpb"))
    digits = SEED_NAME.fullmatch(str(name)) if isinstance(name, str | int) else None
    score = as_figure(result)
    return ListedSeed(int(digits[1]) if digits else None, score if score and score.value else None)
