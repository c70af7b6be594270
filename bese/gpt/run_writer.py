"""Write the run's folder, its log and its metrics. Only rank 0 writes."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from bese.bundler.packed import SOURCE_NAME
from bese.errors import InputError, visible
from bese.formats.files import write_atomically
from bese.formats.run import (
    LOG_NAME,
    METRICS_HEADER,
    METRICS_NAME,
    MODEL_FILE_NAME,
    RUN_NAME,
    SCRIPT_NAME,
    load_metrics,
)
from bese.gpt.optimization.checkpoint import CHECKPOINT_NAME
from bese.gpt.settings.config import Config
from bese.gpt.weights_file import WEIGHTS_NAME

Echo = Callable[[str], object]


class RunCode(NamedTuple):
    """A run's folder keeps the code that made it."""

    script: bytes  # This is the packed script that a record ships, and its size counts.
    model_source: str = ""  # This is the text of MODEL_FILE, which the script holds too.
    readable: bytes = b""  # This is the script before it was packed.


def check_out_dir(config: Config) -> None:
    """Refuse a folder in which this run would destroy something that it was not told to."""
    folder = Path(config.out_dir)
    if (folder / METRICS_NAME).exists() and (folder / SCRIPT_NAME).exists():
        finished = (folder / RUN_NAME).exists()
        if not config.overwrite and (finished or not config.resume):
            state = "a finished run. Set" if finished else "an unfinished run. Set RESUME=1 to go on,"
            raise InputError(f"{folder}: it holds {state} OVERWRITE=1 to replace it, or another OUT_DIR.")
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: it is neither an empty folder nor a run. Set another OUT_DIR.")


class RunWriter:
    def __init__(self, folder: Path, echo: Echo, writes: bool) -> None:
        self.folder, self.echo, self.writes = folder, echo, writes

    def begin(self, code: RunCode, label: str, resumed_step: int) -> None:
        """Clear away what an earlier attempt wrote after `resumed_step`."""
        if not self.writes:
            return
        self.echo(f"out_dir:{visible(self.folder)}")  # The log leaves this out, since a record publishes it.
        rows: list[dict[str, Any]] = [METRICS_HEADER]
        if resumed_step:
            rows += [row for row in load_metrics(self.folder) if row["step"] <= resumed_step]
        else:
            rows.append({"event": "start", "step": 0, "label": label})
            for pattern in RUN_NAME, CHECKPOINT_NAME, LOG_NAME, WEIGHTS_NAME, "final_model.*.ptz":
                for path in self.folder.glob(pattern):
                    path.unlink()
        for half_written in self.folder.glob(".*.pt.*.tmp"):  # A kill leaves these.
            half_written.unlink()
        self.save(SCRIPT_NAME, code.script)
        (self.folder / SOURCE_NAME).unlink(missing_ok=True)
        for name, content in (SOURCE_NAME, code.readable), (MODEL_FILE_NAME, code.model_source.encode()):
            if content:
                self.save(name, content)
        self.save(METRICS_NAME, "".join(json.dumps(row) + "\n" for row in rows).encode())

    def save(self, name: str, content: bytes) -> None:
        if self.writes:
            write_atomically(self.folder / name, content)

    def log(self, *lines: str) -> None:
        if self.writes:
            for line in map(visible, lines):
                self._append(LOG_NAME, line)
                self.echo(line)

    def measure(self, event: str, step: int, **numbers: float) -> None:
        if self.writes:
            self._append(METRICS_NAME, json.dumps({"event": event, "step": step, **numbers}))

    def _append(self, name: str, line: str) -> None:
        with (self.folder / name).open("a", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(line + "\n")
