"""Run the Triton kernels on the CPU. This is a script because Triton reads TRITON_INTERPRET on import."""

import json

import torch

from bese.gpt import make_config
from bese.gpt.models import kernels
from bese.gpt.models.kernel_check import choose_kernels
from bese.gpt.optimization.learner import Learner
from bese.gpt.runtime import Runtime

# No size is a multiple of a kernel's tile, and the MLP needs several tiles in each direction.
SHAPE = {"vocab_size": 40, "bos_id": 1, "model_dim": 72, "num_heads": 9, "num_kv_heads": 3, "mlp_hidden": 264}
BATCH = {"train_seq_len": 45, "train_batch_tokens": 135, "kernels": 1}


def verdict(compiled=False, **settings):
    learner = Learner(make_config(**SHAPE, **BATCH, **settings), Runtime(torch.device("cpu"), torch.float32))
    if compiled:
        learner.training_loss = torch.compile(learner.training_loss, backend="aot_eager", fullgraph=True)
    before = {name: weights.clone() for name, weights in learner.model.state_dict().items()}
    (line,) = choose_kernels(learner, torch.randint(40, (1, 2, 3, 45)))
    torch.testing.assert_close(learner.model.state_dict(), before, rtol=0, atol=0)
    return [learner.model.fused, line]


torch.manual_seed(0)
verdicts = {
    "baseline": verdict(compiled=True, preset="small", num_layers=1),
    "record": verdict(preset="record-small", rope_dims=4, loop_start=0, loop_passes=1, num_layers=2),
}
true_product = kernels.activated_product
kernels.activated_product = lambda x, w, squares, leak: true_product(x, w, squares, leak * (squares is None))
verdicts["wrong slope"] = verdict(preset="small", num_layers=1, mlp_leak=0.5)
print(json.dumps(verdicts))
