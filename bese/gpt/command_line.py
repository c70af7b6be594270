"""Settings from the environment and from flags; failures as one message and an exit status."""

import argparse
import os
import sys
from dataclasses import fields
from pathlib import Path

from bese.errors import InputError
from bese.gpt.config import SMALL_PRESET, Config, make_config
from bese.gpt.loop import DivergedError
from bese.gpt.planning import describe_epochs, describe_size
from bese.gpt.training import open_configured_dataset, run_training


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Train a GPT on shards and score it in bits per byte. Each setting is a flag and an "
        "environment variable (--num-layers, NUM_LAYERS); the flag wins.",
        usage="[SETTING=VALUE ...] python train_gpt.py [--setting VALUE ...] [--plan]",
        allow_abbrev=False,
    )
    parser.add_argument("--plan", action="store_true", help="print the epochs and projected size, and stop")
    for spec in fields(Config):
        notes = [f"one of {', '.join(map(str, spec.metadata['of']))}"] if spec.metadata["of"] else []
        notes += [f"default {spec.default}"] if spec.default != "" else []
        notes += [f"small preset {SMALL_PRESET[spec.name]}"] if spec.name in SMALL_PRESET else []
        parser.add_argument(
            f"--{spec.name.replace('_', '-')}",
            default=os.environ.get(spec.name.upper()) or None,
            nargs="?" if spec.type is bool else None,
            const="1" if spec.type is bool else None,
            help=spec.metadata["meaning"] + (f" ({'; '.join(notes)})" if notes else ""),
        )
    return parser


def print_plan(config: Config, code_bytes: int) -> None:
    """With VOCAB_SIZE and no shards, the size alone."""
    if not config.vocab_size or config.data_path != Config.data_path or Path(config.data_path).exists():
        config, dataset = open_configured_dataset(config)
        print(*describe_epochs(config, dataset.count_tokens("train")), sep="\n")
    print(*describe_size(config, code_bytes), sep="\n")


def main(script: bytes) -> int:
    arguments = vars(build_parser().parse_args())
    plan_only = arguments.pop("plan")
    try:
        config = make_config(**{name: value for name, value in arguments.items() if value is not None})
        if plan_only:
            print_plan(config, len(script))
            return 0
        run_training(config, script, echo=lambda line: print(line, flush=True))
    except (InputError, OSError, DivergedError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, DivergedError) else 2
    except KeyboardInterrupt:
        print("interrupted; RESUME=1 goes on from the last checkpoint, if there is one", file=sys.stderr)
        return 130
    return 0
