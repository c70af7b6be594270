"""Ask a run's own model for each token's logits, in the windows in which the evaluator would score it.

Compressing and decompressing run the same loop, and it hands the model no token before that token is coded.
A model that looks ahead therefore gains nothing here.

One token at a time is slow in torch, so a long text is cut into lanes, which advance side by side as the rows
of a batch. A lane's first token is coded with no context. Test-time training learns from the text in order,
so it always has one lane.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bese import progress
from bese.gpt import Config, LanguageModel, SavedRun
from bese.gpt.score import Adapters, sliding_windows, ttt_windows

MAX_LANES = 64
MAX_CACHED_TOKENS = 1 << 15  # This bounds the memory for the keys and values of all lanes.
OPENING_SHARE = 0.003  # The tokens that open the lanes may add this share to the file.
MIN_SLIDING_LANE_WINDOWS = 16  # A lane's first window lacks the context that a sliding window would have.

# This is the encoder's or the decoder's `code`. It takes logits, and writes or reads an id for each row.
Coder = Callable[[np.ndarray, np.ndarray], None]


def choose_lanes(run: SavedRun, config: Config, tokens: np.ndarray) -> int:
    """Return the most lanes whose opening tokens stay within OPENING_SHARE of the file."""
    length = config.context
    least_tokens = length * (MIN_SLIDING_LANE_WINDOWS if config.eval_stride else 1)
    lanes = min(MAX_LANES, MAX_CACHED_TOKENS // length, (len(tokens) - 1) // least_tokens)
    if config.eval_mode == "ttt" or lanes < 2:
        return 1
    score = run.score(tokens, mode="stream", stride=0, text_bytes=1)
    affordable = OPENING_SHARE * score.val_loss * score.tokens / math.log(config.vocab_size)
    return int(min(lanes, 1 + affordable))


@torch.no_grad()
def code_tokens(
    model: LanguageModel, config: Config, tokens: np.ndarray, lanes: int, code: Coder, label: str
) -> None:
    """Pass every token but the first through `code`. A decoder fills `tokens` as it goes."""
    targets, length = len(tokens) - 1, config.context
    if not targets:
        return
    # Each lane holds whole windows, so that plain windows are exactly the evaluator's.
    lane_targets = -(-targets // (lanes * length)) * length
    starts = np.arange(0, targets, lane_targets)

    def code_at(places: np.ndarray, logits: np.ndarray) -> None:
        ids = tokens[places]
        code(logits, ids)
        tokens[places] = ids

    def read(start: int, stop: int) -> Tensor:
        """Return these positions of every lane. The last lane may end early, and then repeats a token."""
        return torch.from_numpy(tokens[np.minimum(starts[:, None] + np.arange(start, stop), targets)])

    if len(starts) > 1:
        code_at(starts[1:], np.zeros((len(starts) - 1, config.vocab_size)))
    with ExitStack() as stack:
        advance, done = stack.enter_context(progress.task(label, targets, "tokens")), len(starts) - 1
        adapters = Adapters(model, config) if config.eval_mode == "ttt" else None
        if adapters:
            stack.enter_context(adapters.attached(documents=1))
            windows = ttt_windows(targets, config)
        else:
            windows = sliding_windows(lane_targets, length, config.eval_stride)
        for start, first, stop in windows:
            cache: dict[str, Any] = {}
            for position in range(first, min(stop, lane_targets, targets)):
                ids = read(start if position == first else position, position + 1)
                logits = (adapters or model).predict(ids, 1, cache)[:, 0].numpy()
                places = starts + position + 1
                # A lane's last target may be the token that opened the next lane, which is already known.
                uncoded = (places <= targets) & ~np.isin(places, starts)
                if uncoded.any():
                    code_at(places[uncoded], logits[uncoded])
                done += int(uncoded.sum())
                advance(done)
            if adapters and stop < targets:
                adapters.score_then_learn(read(start, stop), read(first + 1, stop + 1))


def ttt_drift(model: LanguageModel, config: Config, tokens: np.ndarray) -> float:
    """Return how much the losses differ, in nats, when the adapters start one rounding error apart.

    Another machine's rounding errors would grow alike. They stay near 1e-14 unless the rate is so high that
    the learning is chaotic.
    """
    adapters, twice, drift = Adapters(model, config), torch.from_numpy(tokens).expand(2, -1), 0.0
    with adapters.attached(documents=2), progress.task("checking", len(tokens) - 1, "tokens") as advance:
        adapters.values[1] *= 1 + 2**-52
        for start, first, stop in ttt_windows(len(tokens) - 1, config):
            stop = min(stop, len(tokens) - 1)
            losses = adapters.score_then_learn(twice[:, start:stop], twice[:, first + 1 : stop + 1])
            drift = max(drift, float((losses[0] - losses[1]).abs().max()))
            advance(stop)
    return drift


def stays_in_float64(model: LanguageModel) -> bool:
    """Tell whether a forward pass uses no narrower float. A MODEL_FILE that calls `.float()` does use one."""
    with _FloatTypeRecorder() as recorder, torch.no_grad():
        model.predict(torch.zeros(1, 1, dtype=torch.int64), 1, {})
    return recorder.types <= {torch.float64}


class _FloatTypeRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.types: set[torch.dtype] = set()

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self.types |= {
            value.dtype
            for value in (*args, result)
            if isinstance(value, Tensor) and value.is_floating_point()
        }
        return result
