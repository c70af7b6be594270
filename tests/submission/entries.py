"""A record folder as other entrants write one, with the figures of the challenge's baseline."""

import json
import math

CODE = "raise SystemExit('the checker must not run this')\n".ljust(47_642, "#")
LOG = """\
    log0(f"final_int8_zlib_roundtrip_exact val_loss:{{q_val_loss:.8f}} val_bpb:{{q_val_bpb:.8f}}")
# final_int8_zlib_roundtrip val_loss:1.0 val_bpb:0.5
val_loader:shards pattern=./data/fineweb_val_*.bin tokens:62021632
world_size:8 grad_accum_steps:1
seed:{seed}
step:13780/20000 val_loss:2.0606 val_bpb:1.2172 train_time:{train_ms}ms step_avg:43.54ms
Serialized model: 67224983 bytes
Code size: 47642 bytes
Total submission size: 67272625 bytes
Serialized model int8+zlib: {model} bytes (payload:17178912)
final_int8_zlib_roundtrip val_loss:{loss:.4f} val_bpb:{bpb:.4f} eval_time:{eval_ms}ms
final_int8_zlib_roundtrip_exact val_loss:{loss:.8f} val_bpb:{bpb:.8f}
"""
VAL_BYTES = 151_080_363
NATS_PER_BPB = math.log(2) * VAL_BYTES / 62_021_632
SCORES = {1: 1.2234, 2: 1.2244, 3: 1.2254}
CLAIMS = {
    "author": "An entrant",
    "name": "Baseline",
    "track": "10min_16mb",
    "val_bpb": 1.2244,
    "val_bpb_std": 0.001,
    "bytes_code": 47_642,
    "bytes_total": 15_863_489,
    "seeds": [1, 2, 3],
}


def log_text(seed, bpb, nats_per_bpb=NATS_PER_BPB, **figures):
    usual = {"train_ms": 600_038, "eval_ms": 1401, "model": 15_815_847}
    return LOG.format(seed=seed, bpb=bpb, loss=bpb * nats_per_bpb, **(usual | figures))


def write_record(folder, claims=None, scores=SCORES, **figures):
    folder.mkdir(parents=True)
    (folder / "README.md").write_text("# Baseline\n")
    (folder / "train_gpt.py").write_text(CODE)
    (folder / "submission.json").write_text(json.dumps(CLAIMS | (claims or {})))
    for seed, bpb in scores.items():
        (folder / f"train_seed{seed}.log").write_text(log_text(seed, bpb, **figures))
    return folder


def findings(report, status):
    return "\n".join(f"{item.code}: {item.message}" for item in report.findings if item.status == status)
