"""Open a causal Hugging Face model for scoring. No code from its folder is run."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bese.errors import InputError
from bese.extras import require
from bese.formats.files import parse_json_object, read_file
from bese.gpt.model import UNSCORED, token_losses

MAX_LOGITS = 2**26  # at once. A long window of a large vocabulary would otherwise take tens of gigabytes.
LOSS_ROWS = 64  # The softmax of so few rows stays in the cache.
# By default transformers fetches kernels from the Hub, and a config.json can name more of them.
NO_OUTSIDE_CODE = {
    "trust_remote_code": False,
    "use_kernels": False,
    "attn_implementation": None,
    "experts_implementation": None,
}
CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length")


class HuggingFaceModel:
    def __init__(self, folder: Path, name: str, device: torch.device) -> None:
        """`name` is what the user called the model."""
        self.name = name
        transformers = _import_transformers()
        config = read_causal_config(folder, name)
        if getattr(config, "activation_function", None) == "gelu_new":  # GPT-2's, in eight passes over memory
            config.activation_function = "gelu_pytorch_tanh"  # the same formula, in one
        # A CPU is slow in half precision, so it gets float32. A GPU gets the checkpoint's own type.
        dtype = torch.float32 if device.type == "cpu" else "auto"
        with _loading(name):
            model, info = transformers.AutoModelForCausalLM.from_pretrained(
                folder, config=config, dtype=dtype, output_loading_info=True, **NO_OUTSIDE_CODE
            )
        if missing := sorted(info["missing_keys"]):  # transformers would leave those weights random.
            raise InputError(f"{name}: its weights lack {missing[0]}. Give a whole causal language model.")
        self.model, self.head = model.to(device).eval(), model.get_output_embeddings()
        sizes = (getattr(config.get_text_config(), key, None) for key in CONTEXT_NAMES)
        self.context = next((size for size in sizes if isinstance(size, int) and size > 0), None)
        self.vocab_size = len(model.get_input_embeddings().weight)
        self._require_causal(device)

    @torch.no_grad()
    def losses(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Return each target's loss in nats, as (batch, time). Only scored positions go through the head.

        They go a slice at a time, each in place of a dummy token's state. So whatever the model does to its
        logits afterwards, such as a soft cap, is still done by its own code.
        """
        scored, slices = targets != UNSCORED, []
        size = max(1, MAX_LOGITS // self.vocab_size)

        def give_next_slice(head: torch.nn.Module, inputs: tuple) -> Tensor:
            if not losses:
                slices.extend(inputs[0][scored].split(size))
            return slices[len(losses)][None]

        losses: list[Tensor] = []
        with self.head.register_forward_pre_hook(give_next_slice):
            for wanted in targets[scored].split(size):
                logits = self.model(input_ids=ids[:1, :1] if losses else ids, use_cache=False).logits
                if not slices:
                    raise InputError(f"{self.name}: its logits bypass its output layer. Score another model.")
                blocks = zip(logits[0].split(LOSS_ROWS), wanted.split(LOSS_ROWS), strict=True)
                losses.append(
                    torch.cat([token_losses(block[None], right[None])[0] for block, right in blocks])
                )
        return torch.zeros_like(targets, dtype=torch.float32).masked_scatter_(scored, torch.cat(losses))

    def _require_causal(self, device: torch.device) -> None:
        """Some models that transformers lists as causal, such as XLNet, still see the text ahead."""
        ids = torch.arange(min(8, self.context or 8), device=device)[None] % self.vocab_size
        changed = torch.cat((ids[:, :-1], ids[:, :1]), dim=1)
        first, second = (self.losses(row, ids)[0, :-1] for row in (ids, changed))
        if not torch.allclose(first, second, rtol=0, atol=1e-4 if device.type == "cpu" else 0.05):
            raise InputError(
                f"{self.name}: {type(self.model).__name__} sees later tokens, so its losses are no score. "
                "Give a causal language model."
            )


def read_causal_config(folder: Path, name: str) -> Any:
    """Return the model's configuration, or refuse a model that cannot give a text's probability."""
    transformers = _import_transformers()
    try:
        fields = parse_json_object(read_file(folder / "config.json", "model's configuration"))
    except ValueError as error:
        raise InputError(f"{name}: cannot use its config.json: {error}. Copy it again.") from None
    kind, classes = str(fields.get("model_type")), fields.get("architectures") or []
    title = classes[0] if isinstance(classes, list) and classes else kind
    if kind not in transformers.CONFIG_MAPPING:
        cause = (
            "needs code of its own, which is never run" if "auto_map" in fields else "is of an unknown kind"
        )
        raise InputError(f"{name}: {title} {cause}. Give a model that the installed transformers has.")
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    names = transformers.models.auto.modeling_auto
    if config.is_encoder_decoder:
        cause = "an encoder-decoder model"
    elif kind in names.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
        cause = "a masked model"
    elif kind not in names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        cause = "no causal language model"
    elif "auto_map" in fields and not hasattr(transformers, str(title)):
        cause = "a model with code of its own, which is never run"
    elif getattr(config, "quantization_config", None):
        raise InputError(f"{name}: its quantized weights need kernels from elsewhere. Give the float model.")
    else:
        return config
    raise InputError(f"{name}: {title} is {cause}, so it cannot be scored. Give a causal language model.")


def _import_transformers() -> Any:
    try:
        return require("transformers", extra="transformers")
    except ImportError as error:  # It refuses to start beside a version of tokenizers that it does not know.
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"{cause}. Mend that with: pip install 'bese[transformers]'") from None


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    """Keep transformers quiet, and turn its failure into one line."""
    logging = _import_transformers().logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # transformers, safetensors and torch each raise types of their own.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"{name}: cannot load this model: {cause}. Copy or download it again.") from None
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
