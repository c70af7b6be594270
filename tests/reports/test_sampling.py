from types import SimpleNamespace

from click.testing import CliRunner

from bese.cli.sample import command as sample
from bese.reports.sampling import sample_text
from tests.gpt.toy import FROZEN

RUN = FROZEN / "int8"


def test_the_prompt_follows_bos_and_a_new_bos_starts_a_paragraph():
    prompts = []
    run = SimpleNamespace(
        tokenizer_path=RUN / "tokenizer.json",
        tokenizer_transform=None,
        generate=lambda ids, count, **_: prompts.append(list(ids)) or [8, 1, 39],
    )
    assert sample_text(run, "Sat") == "sati\n\neta"
    assert prompts == [[1, 10, 6, 5]]


def test_the_command_continues_the_prompt_as_its_seed_says():
    def text(seed):
        return CliRunner().invoke(sample, [str(RUN), "stone", "--tokens", "40", "--seed", seed]).stdout

    assert text("1") == text("1") != text("2")
    assert text("1").startswith("stone")
