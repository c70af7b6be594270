"""Read the settings from the environment and from flags, and turn a failure into one message and a status."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path

from bese.errors import InputError, visible
from bese.formats.run import MODEL_FILE_NAME
from bese.gpt.models.model_file import build_model, read_model_source
from bese.gpt.optimization.loop import DivergedError
from bese.gpt.planning import describe_artifact_plan, describe_epochs
from bese.gpt.run_writer import RunCode
from bese.gpt.settings.config import Config, make_config
from bese.gpt.settings.presets import PRESETS
from bese.gpt.training import open_configured_dataset, run_training


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Train a GPT on shards and score it in bits per byte. Each setting is a flag and an "
        "environment variable (--num-layers, NUM_LAYERS); the flag wins.",
        usage="[SETTING=VALUE ...] python train_gpt.py [--setting VALUE ...] [--plan]",
        allow_abbrev=False,
    )
    parser.add_argument("--plan", action="store_true", help="print the epochs and projected size, and stop")
    for spec in sorted(fields(Config), key=lambda spec: bool(spec.kw_only)):
        choices = spec.metadata["choices"]
        notes = [f"one of {', '.join(map(str, choices))}"] if choices else []
        notes += [f"default {spec.default}"] if spec.default != "" else []
        notes += [f"{name} {preset[spec.name]}" for name, preset in PRESETS.items() if spec.name in preset]
        parser.add_argument(
            f"--{spec.name.replace('_', '-')}",
            default=os.environ.get(spec.name.upper()) or None,
            nargs="?" if spec.type is bool else None,
            const="1" if spec.type is bool else None,
            help=spec.metadata["meaning"] + (f" ({'; '.join(notes)})" if notes else ""),
        )
    return parser


def print_plan(config: Config, code_bytes: int, model_source: str) -> None:
    """Print the epochs and the projected size. With VOCAB_SIZE and no shards, print the size alone."""
    if not config.vocab_size or config.data_path != Config.data_path or Path(config.data_path).exists():
        config, dataset = open_configured_dataset(config)
        print(*describe_epochs(config, dataset.count_tokens("train")), sep="\n")
    model = build_model(config, source=model_source)
    print(f"model_params:{sum(weights.numel() for weights in model.parameters())}")
    print(*describe_artifact_plan(config, model, code_bytes), sep="\n")


def require_packed_model(config: Config, packed_source: str) -> Config:
    """Refuse any model but the one that the packed script holds, since only its bytes are counted."""
    if config.model_file and read_model_source(config.model_file) != packed_source:
        raise InputError(
            f"{config.model_file}: this script does not hold that model, so its code would go uncounted. "
            "Leave MODEL_FILE unset, or start bese's own train_gpt.py, which packs the file in."
        )
    return replace(config, model_file=config.model_file or MODEL_FILE_NAME) if packed_source else config


def main(script: bytes | Callable[[str], RunCode], model_source: str = "", readable: bytes = b"") -> int:
    """Run the trainer, and return its exit status.

    The packed script passes the parts of its `RunCode`. bese's launcher gives a function that builds it.
    """
    arguments = vars(build_parser().parse_args())
    plan_only = arguments.pop("plan")
    try:
        config = make_config(**{name: value for name, value in arguments.items() if value is not None})
        if callable(script):
            code = script(read_model_source(config.model_file))
        else:
            config, code = require_packed_model(config, model_source), RunCode(script, model_source, readable)
        if plan_only:
            print_plan(config, len(code.script), code.model_source)
            return 0
        run_training(config, code, echo=lambda line: print(line, flush=True))
    except (InputError, OSError, DivergedError) as error:
        print(f"error: {visible(str(error))}", file=sys.stderr)
        return 1 if isinstance(error, DivergedError) else 2
    except KeyboardInterrupt:
        print("interrupted; RESUME=1 goes on from the last checkpoint, if there is one", file=sys.stderr)
        return 130
    return 0
