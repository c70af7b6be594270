"""Run the Triton kernels on the CPU. This is a script because Triton reads TRITON_INTERPRET on import."""

import json

import torch

from bese.gpt import kernels, make_config
from bese.gpt.checks import choose_kernels
from tests.gpt.toy import new_trainer

# No size is a multiple of a kernel's tile, and the MLP needs several tiles in each direction.
SHAPE = {"vocab_size": 40, "bos_id": 1, "model_dim": 72, "num_heads": 9, "num_kv_heads": 3, "mlp_hidden": 264}
BATCH = {"train_seq_len": 45, "train_batch_tokens": 135, "kernels": 1}


def verdict(compiled=False, **settings):
    trainer = new_trainer(make_config(**SHAPE, **BATCH, **settings))
    if compiled:
        trainer.training_loss = torch.compile(trainer.training_loss, backend="aot_eager", fullgraph=True)
    before = {name: weights.clone() for name, weights in trainer.model.state_dict().items()}
    (line,) = choose_kernels(trainer, lambda length: torch.randint(40, (1, 2, 3, length)))
    torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)
    return [trainer.model.fused, line]


torch.manual_seed(0)
verdicts = {
    "baseline": verdict(compiled=True, preset="small", num_layers=1),
    "record": verdict(preset="record-small", rope_dims=4, loop_passes=1, num_layers=2),
}
true_product = kernels.activated_product
kernels.activated_product = lambda x, w, squares, leak: true_product(x, w, squares, leak * (squares is None))
verdicts["wrong slope"] = verdict(preset="small", num_layers=1, mlp_leak=0.5)
print(json.dumps(verdicts))
