"""An arm is a named change of settings. This module reads arms as `bese experiment` takes them."""

import hashlib
import re
from collections.abc import Iterable, Sequence

from bese.errors import InputError

BASE = "base"  # the arm that changes nothing
LONGEST_FOLDER_NAME = 60
# The experiment chooses these for each run.
FIXED_SETTINGS = {"data_path", "tokenizer_path", "out_dir", "run_id", "seed", "vocab_size", "bos_id"}
FIXED_SETTINGS |= {"resume", "overwrite"}
NEXT_SETTING = re.compile(r",(?=\s*[A-Za-z_][\w-]*\s*=)")  # Any other comma belongs to a value.
END_OF_SCHEDULE = re.compile(r"(@\s*1(?:\.0*)?)\s*,")  # A schedule has commas of its own, and ends at 1.

Settings = dict[str, str]


def parse_arms(arms: Sequence[str], grids: Sequence[str]) -> dict[str, Settings]:
    """Return each arm's settings by its name.

    >>> parse_arms(["deep:NUM_LAYERS=4,XSA=1"], ["BETA2=0.9,0.99"])  # doctest: +NORMALIZE_WHITESPACE
    {'base': {}, 'deep': {'num_layers': '4', 'xsa': '1'},
     'BETA2=0.9': {'beta2': '0.9'}, 'BETA2=0.99': {'beta2': '0.99'}}
    """
    named = []
    for arm in arms:
        name, colon, settings = arm.partition(":")
        if not (name.strip() and colon):
            raise InputError(f"--arm {arm}: it has no name. Write it as in --arm deep:NUM_LAYERS=4,XSA=1.")
        named.append((name.strip(), parse_settings(NEXT_SETTING.split(settings), f"--arm {arm}")))
    for grid in grids:
        [(setting, values)] = parse_settings([grid], f"--grid {grid}").items()
        is_schedule = setting == "seq_len_schedule"
        for value in END_OF_SCHEDULE.sub(r"\1;", values).split(";") if is_schedule else values.split(","):
            point = f"{setting.upper()}={value.strip()}"
            named.append((point, parse_settings([point], f"--grid {grid}")))
    by_name: dict[str, Settings] = {BASE: {}}
    for name, changes in named:
        if name in by_name:
            cause = (
                "the arm that changes nothing has that name" if name == BASE else "two arms have that name"
            )
            raise InputError(f"arm {name}: {cause}. Give each arm a name of its own.")
        by_name[name] = changes
    return by_name


def parse_settings(assignments: Iterable[str], place: str) -> Settings:
    settings: Settings = {}
    for assignment in assignments:
        name, _, value = (part.strip() for part in assignment.partition("="))
        name = name.lower().replace("-", "_")
        if not (name and value):
            raise InputError(f"{place}: {assignment!r} sets nothing. Write it as in NUM_LAYERS=4.")
        if name in FIXED_SETTINGS:
            remedy = {"seed": "Use --seeds.", "vocab_size": "Give a --tokenizer of each size."}
            raise InputError(
                f"{place}: the experiment chooses {name.upper()} itself. {remedy.get(name, 'Leave it out.')}"
            )
        if settings.setdefault(name, value) != value:
            raise InputError(f"{place}: {name.upper()} has two values. Give one, or use --grid.")
    return settings


def folder_name(arm: str) -> str:
    """Return a name that is safe on any disk. A digest keeps apart the arms that it would confuse."""
    plain = re.sub(r"[^a-z0-9_=.+-]|^\.", "_", arm.lower())[:LONGEST_FOLDER_NAME]
    return (
        plain if plain == arm else f"{plain}-{hashlib.sha256(arm.encode(errors='replace')).hexdigest()[:8]}"
    )
