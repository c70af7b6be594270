"""Many records at once, and the challenge's real entries."""

import json
import tarfile

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

from bese.cli.main import cli
from bese.errors import InputError
from bese.submission import check_record, check_records
from tests.submission.entries import NATS_PER_BPB, write_record


def run_check(*arguments):
    return CliRunner().invoke(cli, ["record", "check", *map(str, arguments)])


@pytest.fixture
def track(tmp_path):
    track = tmp_path / "records/track_10min_16mb"
    for name, score, factor in ("plain", 1.2, 1), ("inflated", 1.0, 1.25), ("best", 1.1, 1):
        write_record(
            track / name, {"val_bpb": score, "seeds": [1]}, {1: score}, nats_per_bpb=NATS_PER_BPB * factor
        )
    (track / "README.md").write_text("The entries.")
    return track


def test_the_table_is_sorted_by_the_corrected_score(track):
    done = run_check(track)
    assert [line.split() for line in done.stdout.splitlines()[1:4]] == [
        ["best", "1.1000", "1.1000", "15,863,489", "600", "1", "1", "passes"],
        ["plain", "1.2000", "1.2000", "15,863,489", "600", "1", "1", "passes"],
        ["inflated", "1.0000", "1.2500", "15,863,489", "600", "1", "1", "FAILS:", "bytes"],
    ]
    assert done.exit_code == 1 and "flattered by 0.2500" in done.stdout


def test_every_way_of_naming_the_records_gives_one_list(track):
    folders = [track / name for name in ("best", "plain", "inflated")]
    expected = [
        {"folder": str(folder), **json.loads(run_check(folder, "--json").stdout)} for folder in folders
    ]
    for paths in [track], [track.parent], folders[::-1], [track, folders[0]]:
        assert json.loads(run_check(*paths, "--json").stdout) == expected
    assert check_records(track).to_list() == expected
    assert run_check(*folders[:2]).exit_code == 0


def test_an_unreadable_record_fails_alone(track):
    (track / "best/submission.json").write_text("{")
    reports = check_records(track).reports
    assert reports[track / "plain"].ok and "not valid JSON" in reports[track / "best"].findings[0].message


def test_a_path_with_no_record_is_bad_input(track, tmp_path):
    (tmp_path / "track_empty").mkdir()
    assert [run_check(track, tmp_path / name).exit_code for name in ("track_empty", "nowhere")] == [2, 2]
    with pytest.raises(InputError, match="neither one record's folder nor a score"):
        check_record(track / "best", against=track)


@pytest.mark.parametrize("against", ["1,061", "nan", 0, -1.0, True, [1.06]])
def test_a_score_to_beat_is_never_guessed(track, against):
    with pytest.raises(InputError, match="Give"):
        check_record(track / "best", against=against)


def test_a_track_is_not_judged_as_one_record(track):
    with pytest.raises(InputError, match="check_records"):
        check_record(track)


def test_hidden_files_are_no_part_of_a_record(track):
    record = track / "best"
    (record / "train_gpt.py").rename(record / "train_mine.py")
    before = check_record(record)
    (record / "._train_mine.py").write_bytes(bytes(47_642))
    (record / ".venv").mkdir()
    (record / ".venv/notes.txt").write_text("final val_loss:9.0 val_bpb:3.0")
    assert check_record(record) == before


def test_an_entrys_text_stays_text(track):
    name = "a|b <img src=x> [c](d) **e** `f` www.g.h @i\n# j\x1b[2J"
    folder = (track / "inflated").rename(track / name)
    (folder / "<b>\x1b.log").write_text("step:1/2 train_time:1ms")
    for paths in [track], [folder]:
        markdown = run_check(*paths, "--markdown").stdout
        tokens = MarkdownIt().enable("table").parse(markdown)
        inline = [child for token in tokens for child in token.children or ()]
        assert {child.type for child in inline} == {"text"}
        assert not {"heading_open", "html_block"} & {token.type for token in tokens}
        assert "a|b <img src=x> [c](d) **e** `f` www.g.h @\u2060i\\n# j\\x1b[2J" in [
            c.content for c in inline
        ]
        assert "www.g" not in markdown
    assert "\x1b" not in check_records(track).to_text() + check_record(folder).to_text()


def test_the_real_entries_get_their_verdicts(test_data, tmp_path):
    with tarfile.open(test_data / "records/folders.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((test_data / "records/expected.json").read_text())["folders"]
    reports = {item["folder"]: item for item in check_records(tmp_path).to_list()}
    assert len(reports) == len(expected)
    for name, verdict in expected.items():
        report = reports[str(tmp_path / name)]
        codes = {
            group: {item["code"] for item in report[group]} for group in ("problems", "unchecked", "passed")
        }
        assert report["ok"] == (verdict["exit"] == 0), name
        assert codes["problems"] >= set(verdict.get("problems", ())), name
        assert not verdict.get("no_other_problems") or codes["problems"] == set(verdict["problems"]), name
        assert codes["unchecked"] >= set(verdict.get("unchecked", ())), name
        assert not codes["passed"] & (codes["unchecked"] | codes["problems"]), name
    excess = {
        name[-4:]: report["corrected_bpb"] / report["val_bpb"] - 1
        for name, report in reports.items()
        if report["corrected_bpb"]
    }
    assert [round(100 * excess[number], 1) for number in ("1666", "1143", "1734")] == [-2.7, 4.1, 17.7]


def test_a_real_miscount_wins_nothing_by_hiding_its_token_count(test_data, tmp_path):
    with tarfile.open(test_data / "records/folders.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    (entry,) = tmp_path.glob("*/*PR1734")
    for log in entry.rglob("*.log"):
        log.write_text("".join(line for line in log.read_text().splitlines(True) if "tokens" not in line))
    report = check_record(entry, against=1.0611)
    assert not report.ok and report.has("unchecked", "significance")
    reports = check_records(entry.parent).reports
    place = list(reports).index(entry)
    assert reports[entry].verdict().startswith("unverified: bytes")
    assert not any(later.corrected_bpb for later in list(reports.values())[place:])
