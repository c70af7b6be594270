import json

import pytest
from click.testing import CliRunner

from bese.cli.plot import command as plot
from bese.errors import InputError
from bese.reports.curves import draw_curves, plot_curves, sketch_curve
from tests.gpt.toy import FROZEN


def unfinished_run(folder, losses):
    rows = [
        {"event": "train", "step": step, "tokens": step * 500_000, "train_loss": loss}
        for step, loss in enumerate(losses, 1)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def test_the_sketch_averages_steps_into_columns(tmp_path):
    sketch = sketch_curve(unfinished_run(tmp_path, [6, 4, 3, 3, 1, 1]), width=3, height=2)
    assert sketch.splitlines()[:2] == ["  5.00 │█▁", "  1.00 │██▁"]
    assert sketch.endswith("over 3,000,000 tokens")


def test_each_run_has_its_curve_and_a_lossy_score_says_so(tmp_path):
    figure = draw_curves([unfinished_run(tmp_path, [3, 2]), FROZEN / "int8"])
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[0.5, 3], [1, 2]]
    score = json.loads((FROZEN / "int8/run.json").read_text())["score"]["val_bpb"]
    assert [text.get_text() for text in figure.legends[0].texts] == [
        f"{tmp_path.name}: unfinished",
        f"int8: {score:.4f} bits per byte (LOSSY tokenizer)",
    ]


def test_the_command_writes_a_picture(tmp_path):
    CliRunner().invoke(plot, [str(FROZEN / "int8"), str(FROZEN / "int6"), "-o", str(tmp_path / "loss.PNG")])
    assert (tmp_path / "loss.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("losses", "name", "message"),
    [([1], "loss.gif", "unknown kind"), ([], "loss.png", "no step"), ([None], "loss.png", "lacks a number")],
)
def test_bad_input_leaves_no_picture(tmp_path, losses, name, message):
    with pytest.raises(InputError, match=message):
        plot_curves([unfinished_run(tmp_path, losses)], tmp_path / name)
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize("name", ["loss.png", "loss.svg", "loss.pdf"])
def test_another_picture_is_replaced_only_when_asked(tmp_path, command, name):
    picture = tmp_path / name
    picture.write_bytes(b"mine")
    status, _, error = command("plot", FROZEN / "int8", "-o", picture)
    assert status == 2 and "--overwrite" in error and picture.read_bytes() == b"mine"
    assert command("plot", FROZEN / "int8", "-o", picture, "--overwrite")[0] == 0
    assert command("plot", FROZEN / "int8", "-o", picture)[0] == 0
