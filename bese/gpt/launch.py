"""Start a run from the installed package. This builds the packed script that the run keeps."""

from collections.abc import Callable

from bese.bundler.source import build_source
from bese.gpt.models.model_file import read_model_source
from bese.gpt.run_writer import RunCode
from bese.gpt.script import build_script
from bese.gpt.settings.config import Config
from bese.gpt.training import TrainingResult, run_training


def build_code(model_source: str) -> RunCode:
    return RunCode(build_script(model_source), model_source, build_source(model_source))


def train(config: Config, *, echo: Callable[[str], object] = print) -> TrainingResult:
    """Train, write the run to `config.out_dir`, and score it. `echo` gets each line of output."""
    return run_training(config, build_code(read_model_source(config.model_file)), echo)
