"""Read the settings from the environment and from flags, and turn a failure into one message and a status."""

import argparse
import difflib
import os
import re
import sys
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch

from bese.errors import InputError
from bese.formats.run import MODEL_FILE_NAME
from bese.gpt.checkpoint import Launcher
from bese.gpt.config import PRESETS, Config, build_config, config_class
from bese.gpt.model_file import read_model_source
from bese.gpt.train import DivergedError, run_training

# Records and other trainers read these variables. Each pattern has our setting for it, or "" if we lack one.
RECORD_VARIABLES = {
    "MUON_WD|WEIGHT_DECAY": "MUON_WEIGHT_DECAY",
    "EMBED_WD": "EMBED_WEIGHT_DECAY",
    "ADAM_(WD|WEIGHT_DECAY)": "SCALAR_WEIGHT_DECAY",
    "ADAM_BETA[12]": "BETA1 and BETA2",
    "MIN_LR": "MIN_LR_SCALE",
    "GRAD_CLIP": "GRAD_CLIP_NORM",
    "EMBEDDING_LR": "TIED_EMBED_LR",
    "MAX_WALLCLOCK.*": "MAX_WALLCLOCK_SECONDS",
    "MUON_ROW_NORMALIZE": "MUON_ROW_NORM",
    "(NUM_|MAX_)?ITERS|NUM_ITERATIONS": "ITERATIONS",
    "SEQ_LEN": "TRAIN_SEQ_LEN",
    "TRAIN_BATCH_SIZE": "TRAIN_BATCH_TOKENS",
    "(TRAIN|VAL)_FILES": "DATA_PATH",
    "EMA(_ENABLED)?|SWA_.+": "EMA_DECAY",
    "(PHASED_|LORA_)?TTT_ENABLED": "EVAL_MODE=ttt",
    "TTT_CHUNK_.+": "TTT_CHUNK",
    "TTT_LORA_RANK": "TTT_RANK",
    "TTT_LORA_LR": "TTT_LR",
    "TTT_LORA_ALPHA": "TTT_SCALE",
    "TTT_BATCH_.+": "TTT_BATCH_DOCUMENTS",
    "TTT_EVAL_SEQ_LEN": "EVAL_SEQ_LEN",
    "TRAIN_SEQ_SCHEDULE": "SEQ_LEN_SCHEDULE",
    "SLIDING_WINDOW_.+": "EVAL_STRIDE",
    "VAL_BATCH_TOKENS|EVAL_BATCH_SEQS": "VAL_BATCH_SIZE",
    "GRAD_ACCUM_STEPS": "MICRO_BATCH_TOKENS",
    "MATRIX_BITS": "QUANT_BITS",
    ".+_CLIP_SIGMAS": "ARTIFACT_BYTES and EMBED_STEP",
    "GPTQ_RESERVE_.+": "CALIBRATION_SECONDS",
    "GPTQ_CALIB.+": "CALIBRATION_TOKENS",
    "GPTQ_ENABLED": "QUANTIZER=gptq",
    "SMEAR_GATE.*": "SMEAR",
    "XSA_.+": "XSA",
    "LN_SCALE": "NORM_SCALE",
    "SKIP_GATES_ENABLED": "SKIP_GATES",
    "(SPARSE|GATED)_ATTN_.+|ATTN_OUT_GATE.*|GATE_WINDOW": "ATTENTION_GATE",
    "PARALLEL_(START_LAYER|RESIDUAL.*|FINAL_LANE)": "PARALLEL_LAYERS",
    "NUM_LOOPS|LOOP_END|RECUR_.+": "LOOP_PASSES, LOOP_FIRST_LAYER and LOOP_LAST_LAYER",
    "ENABLE_LOOPING_AT": "LOOP_START",
    "FUSED_(CE|MLP)_.+": "KERNELS",
    "CASEOPS_.+": "DATA_PATH to shards that have byte sidecars",
    "(PHASED_|GLOBAL_)?TTT_.+|(MUON|GPTQ|LQER|AWQ_LITE|ROPE|WARMDOWN|BIGRAM|NGRAM)_.+|(LATE_)?QAT(_.+)?": "",
    "VE_(ENABLED|DIM|LAYERS)|WARMUP_ITERS": "",
}
# These are one slip away from a setting, but other programs use them.
OTHERS_VARIABLES = re.compile(
    r".*(_DIR|THREADS?)|OS_ID|RUN_UID|SEEDS|SPEED|COMPILER|KERNEL|DEVICES|RESET|OUTDIR|RUNID"
)


def refuse_stray_variables(config: Config, given: dict[str, Any]) -> None:
    """Refuse a variable that was surely meant for this script, but that it would ignore."""
    ours = [spec.name.upper() for spec in fields(config)]
    known = {
        *ours,
        *re.findall(r"[\"'](\w+)[\"']", config.model_source),
    }  # A model may read variables itself.
    faults = []
    for name in sorted(name for name, value in os.environ.items() if value and name not in known):
        ours_instead = (
            setting for pattern, setting in RECORD_VARIABLES.items() if re.fullmatch(pattern, name)
        )
        instead = next(ours_instead, None)
        if name == "DATA_DIR" and "data_path" not in given and not os.path.isdir(config.data_path):  # noqa: PTH112
            instead = "DATA_PATH"
        elif not instead and not OTHERS_VARIABLES.fullmatch(name.upper()):
            instead = _misspelled_setting(name, ours) or instead
        if instead is not None:
            faults.append(f"{name} (set {instead})" if instead else f"{name} (we have no such setting)")
    if faults:
        raise InputError(
            f"this script would ignore {', '.join(faults)}. Unset each; --help lists the settings."
        )


def _misspelled_setting(variable: str, settings: list[str]) -> str:
    name = variable.upper()
    if any(name.endswith(f"_{setting}") for setting in settings) or (name != variable and "_" not in name):
        return ""  # A prefix names another program, and a lower-case word is a shell script's own.
    swaps = (name[:at] + name[at + 1] + name[at] + name[at + 2 :] for at in range(len(name) - 1))
    swapped = [swap for swap in swaps if swap in settings]
    return next(iter(swapped + difflib.get_close_matches(name, settings, n=1, cutoff=0.87)), "")


def build_parser(kind: type[Config]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Train a GPT on shards and score it in bits per byte. Each setting is a flag and an "
        "environment variable (--num-layers, NUM_LAYERS); the flag wins.",
        usage="%(prog)s [--setting VALUE ...]",
        allow_abbrev=False,
    )
    groups = {
        topic: parser.add_argument_group(topic)
        for topic in {spec.metadata["topic"]: 0 for spec in fields(kind)}
    }
    for spec in fields(kind):
        choices = spec.metadata["choices"]
        notes = [f"one of {', '.join(map(str, choices))}"] if choices else []
        notes += [f"default {spec.default}".replace("%", "%%")] if spec.default != "" else []
        notes += [f"{name} {preset[spec.name]}" for name, preset in PRESETS.items() if spec.name in preset]
        groups[spec.metadata["topic"]].add_argument(
            f"--{spec.name.replace('_', '-')}",
            default=os.environ.get(spec.name.upper()) or None,
            nargs="?" if spec.type is bool else None,
            const="1" if spec.type is bool else None,
            help=spec.metadata["meaning"] + (f" ({'; '.join(notes)})" if notes else ""),
        )
    return parser


def config_from_arguments(kind: type[Config], arguments: dict[str, Any]) -> Config:
    given = {name: value for name, value in arguments.items() if value is not None}
    config = build_config(kind, given)
    refuse_stray_variables(config, given)
    return config


def print_now(line: str) -> None:
    print(line, flush=True)


def exit_status(work: Callable[[], object]) -> int:
    try:
        work()
    except (InputError, OSError, DivergedError) as error:
        print(f"error: {InputError(error)}", file=sys.stderr)
        return 1 if isinstance(error, DivergedError) else 2
    except torch.OutOfMemoryError:
        remedy = (
            "Lower MICRO_BATCH_TOKENS for training, or VAL_BATCH_SIZE or TTT_BATCH_DOCUMENTS for scoring."
        )
        print(f"error: the GPU is out of memory. {remedy}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted; RESUME=1 goes on from the last checkpoint, if there is one", file=sys.stderr)
        return 130
    return 0


def main(script: bytes, model_source: str = "", readable: bytes = b"", token_tree: str = "") -> int:
    """Run the packed script, which holds `model_source`, and return its exit status."""

    def work() -> None:
        kind = config_class(MODEL_FILE_NAME, model_source)
        arguments = vars(build_parser(kind).parse_args())
        if (path := arguments["model_file"]) and read_model_source(path) != model_source:
            raise InputError(
                f"{path}: this script does not hold that model, so its code would go uncounted. Leave "
                "MODEL_FILE unset, or start `bese train-gpt`, which packs the file in."
            )
        arguments["model_file"] = path or (MODEL_FILE_NAME if model_source else None)
        run_training(
            config_from_arguments(kind, arguments), Launcher(script, readable, token_tree), print_now
        )

    return exit_status(work)
