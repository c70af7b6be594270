"""Start a run from the installed package. This adds plans and old files, which a record's script lacks."""

import argparse
import functools
import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bese.bundler.packed import pack_script
from bese.bundler.source import build_source
from bese.errors import InputError
from bese.formats.identity import file_sha256
from bese.formats.shard import TOKEN_DTYPE, shard_header
from bese.gpt.checkpoint import Echo, Launcher
from bese.gpt.command_line import build_parser, config_from_arguments, exit_status, print_now
from bese.gpt.config import Config, config_class
from bese.gpt.data import describe_epochs, open_configured_dataset
from bese.gpt.model import LanguageModel, build_model
from bese.gpt.model_file import read_model_source, reporting_model_errors
from bese.gpt.plan import describe_size
from bese.gpt.quantize import StoredTensor, read_artifact, unpack_artifact
from bese.gpt.runtime import join_ranks, require_suitable_machine
from bese.gpt.train import Run, TrainingResult, run_training
from bese.legacy.checkpoint import unpack_version_1, upgrade_checkpoint

REHEARSAL_VOCAB_SIZE = 8192


def load_artifact(path: str | os.PathLike) -> dict[str, Tensor]:
    """Return the float32 weights that an artifact of any version stands for."""

    def unpack(content: bytes) -> dict[str, StoredTensor]:
        old = unpack_version_1(content)
        return unpack_artifact(content) if old is None else {name: StoredTensor(*old[name]) for name in old}

    return read_artifact(Path(path), unpack)


class InstalledLauncher(Launcher):
    def describe_size(self, model: LanguageModel) -> list[str]:
        return describe_size(model, len(self.script))

    def read_artifact(self, path: Path) -> dict[str, Tensor]:
        return load_artifact(path)

    def parts_of_new_ids(self, old_tokenizer: Path, new_tokenizer: Path) -> list[list[int]]:
        from bese.tokenizers import load, token_tree  # Other runs are spared Numba's import.

        return token_tree.parts_of_new_ids(load(old_tokenizer), load(new_tokenizer))

    def upgrade_checkpoint(self, record: dict[str, Any], path: Path) -> dict[str, Any]:
        return upgrade_checkpoint(record, path)


@functools.lru_cache(maxsize=8)
def build_script(model_source: str = "", token_tree: str = "") -> bytes:
    """Return the packed trainer. It holds the text of a user's MODEL_FILE, and the tokenizer's merges."""
    return pack_script(build_source(model_source, token_tree=token_tree))


def launcher_for(config: Config) -> Launcher:
    tree = _describe_tokenizer(config)
    source = build_source(config.model_source, token_tree=tree)
    return InstalledLauncher(build_script(config.model_source, tree), source, tree)


def _describe_tokenizer(config: Config) -> str:
    if not (config.canonical_mask or config.tree_embedding):
        return ""
    from bese.tokenizers import load  # Other runs are spared Numba's import.
    from bese.tokenizers.token_tree import describe_tokens

    _, dataset = open_configured_dataset(config)
    if not dataset.tokenizer_file:
        raise InputError(
            "CANONICAL_MASK and TREE_EMBEDDING need the tokenizer. Set TOKENIZER_PATH, or unset them."
        )
    tokenizer = load(dataset.tokenizer_file, transform=dataset.tokenizer_transform)
    if tokenizer.vocab_size != dataset.table.vocab_size:
        raise InputError(
            f"{dataset.tokenizer_file}: it has no BOS of its own. Export the text with `bese export`."
        )
    tree = {"tokenizer_sha256": file_sha256(dataset.tokenizer_file)}
    tree |= describe_tokens(tokenizer, config.canonical_mask)
    return json.dumps(tree, separators=(",", ":"))


def train(config: Config, *, echo: Echo = print) -> TrainingResult:
    """Train, write the run to `config.out_dir`, and score it. `echo` gets each line of output."""
    # `dataclasses.replace` may have given the config another model file than `make_config` read.
    kind = config_class(config.model_file, read_model_source(config.model_file))
    names = {spec.name for spec in fields(kind)}
    config = kind(**{name: value for name, value in asdict(config).items() if name in names})
    return run_training(config, launcher_for(config), echo)


def has_shards(config: Config) -> bool:
    return config.data_path != Config.data_path or Path(config.data_path).exists()


def print_plan(config: Config) -> None:
    """Print the epochs and the projected size. With VOCAB_SIZE and no shards, print the size alone."""
    if has_shards(config) or not config.vocab_size:
        config, dataset = open_configured_dataset(config)
        print(*describe_epochs(config, dataset.count_tokens("train")), sep="\n")
    else:
        config = _without_token_tree(config)
    launcher = launcher_for(config)
    model = build_model(config.with_token_tree(launcher.token_tree))
    print(f"model_params:{model.count_parameters()}", *launcher.describe_size(model), sep="\n")


def rehearse(config: Config) -> None:
    """Do all that a run does before its first step, and write nothing. With no shards, make tokens up."""
    require_suitable_machine(config)
    blame_model_file = reporting_model_errors(config.model_file, config.model_source, any_error=False)
    with blame_model_file, tempfile.TemporaryDirectory() as scratch, join_ranks(config) as runtime:
        if not has_shards(config):
            config = _with_made_up_shards(config, Path(scratch), runtime.ranks)
        config, dataset = open_configured_dataset(config)
        run = Run(config, dataset, runtime, launcher_for(config))
        run.rehearse()
        if runtime.rank == 0:
            print(*run.notes, f"rehearsal passed on {runtime.describe()}", sep="\n")


def _without_token_tree(config: Config) -> Config:
    """Leave out what cannot be known without the shards' tokenizer."""
    return replace(config, canonical_mask=False, tree_embedding=False)


def _with_made_up_shards(config: Config, folder: Path, ranks: int) -> Config:
    """Write enough tokens and documents that every pass has its full size."""
    size, bos_id = config.vocab_size or REHEARSAL_VOCAB_SIZE, max(0, config.bos_id)
    count = 1 + max(config.val_batch_size, ranks * config.ttt_batch_documents * config.context)
    tokens = np.random.default_rng(0).integers(size, size=count)
    tokens[:: config.context] = bos_id
    for name, values in ("train", tokens), ("val", tokens), ("val_bytes", np.ones(count)):
        content = shard_header(count) + values.astype(TOKEN_DTYPE).tobytes()
        (folder / f"rehearsal_{name}_000000.bin").write_bytes(content)
    return replace(
        _without_token_tree(config), data_path=str(folder), tokenizer_path="", vocab_size=size, bos_id=bos_id
    )


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    """Run `bese train-gpt` or train_gpt.py, and return its exit status."""

    def work() -> None:
        # The model file comes first, since it may add flags.
        first = argparse.ArgumentParser(prog, add_help=False, allow_abbrev=False)
        first.add_argument("--model-file", default=os.environ.get("MODEL_FILE", ""))
        path = first.parse_known_args(argv)[0].model_file
        kind = config_class(path, read_model_source(path))
        parser = build_parser(kind)
        parser.prog = first.prog
        instead = parser.add_mutually_exclusive_group()
        instead.add_argument(
            "--plan", action="store_true", help="print the epochs and projected size, and stop"
        )
        instead.add_argument(
            "--rehearse", action="store_true", help="try every stage at a tiny size, and stop"
        )
        arguments = vars(parser.parse_args(argv))
        plans, rehearses = arguments.pop("plan"), arguments.pop("rehearse")
        config = config_from_arguments(kind, arguments)
        if plans:
            print_plan(config)
        elif rehearses:
            rehearse(config)
        else:
            run_training(config, launcher_for(config), print_now)

    return exit_status(work)
