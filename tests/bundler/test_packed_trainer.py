"""The packed trainer, run with the record's techniques and the Triton kernels."""

from bese.formats.run import load_run_summary
from bese.gpt.launch import build_script
from tests.gpt.toy import TINY, launch, train_tiny, write_dataset

WITHOUT_BESE = (
    "import runpy, sys; sys.modules['bese'] = None; runpy.run_path('train_gpt.py', run_name='__main__')"
)
RECORD = {"preset": "record-small", "rope_dims": 4, "loop_start": 0, "loop_passes": 1, "iterations": 2}


def test_it_gives_the_same_run_as_the_package(tmp_path):
    settings = (
        TINY | RECORD | write_dataset(tmp_path / "shards") | {"eval_mode": "ttt", "calibration_tokens": 256}
    )
    (tmp_path / "train_gpt.py").write_bytes(build_script())
    done = launch(
        "-c", WITHOUT_BESE, cwd=tmp_path, **settings, kernels=1, triton_interpret=1, out_dir="packed"
    )
    assert done.returncode == 0, done.stderr
    assert "kernels:triton" in done.stdout
    packed, plain = load_run_summary(tmp_path / "packed"), train_tiny(tmp_path / "plain", **settings).summary
    assert abs(packed.score.val_bpb - plain.score.val_bpb) < 1e-3
    assert (packed.codec, packed.code_bytes) == (plain.codec, len(build_script()))
