"""Find the runs behind a record's claim.

A folder may also hold reruns, ablations, a rival's log and later evaluations, and its seeds may be
mislabelled. So runs are chosen by their scores, never by their names.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from bese.submission.claims import ListedSeed
from bese.submission.folder import RecordFolder
from bese.submission.logs import Figure, LoggedRun, LoggedScore

MAX_UNIT = 0.001  # A figure with fewer than three decimals gets no more tolerance than one with three.
MAX_SLIP = 0.00005  # A claim that is off by less than this is sloppy, but not wrong.


class ScoredRun(NamedTuple):
    """A run, with the line of its log that gives its score."""

    run: LoggedRun
    score: LoggedScore
    listed: ListedSeed | None = None  # the entry of submission.json that it matches


@dataclass(frozen=True)
class Evidence:
    """The runs by which a record is judged. If none agree with the claim, they are all finished runs."""

    results: list[ScoredRun]
    claim: Figure | None  # the val_bpb that submission.json states
    agrees: bool
    key: str = "val_bpb"  # where it states that
    slips: bool = False  # True if it agrees only within MAX_SLIP

    @property
    def val_bpb(self) -> float:
        return fmean(result.score.bpb.value for result in self.results)

    def scores_by_seed(self) -> list[float]:
        """Return one score for each seed, because a repeated seed is no independent run."""
        by_seed: dict[object, list[float]] = {}
        for run, score, _ in self.results:
            by_seed.setdefault(run if run.seed is None else run.seed, []).append(score.bpb.value)
        return [fmean(scores) for scores in by_seed.values()]


def agrees(claim: Figure, logged: Sequence[Figure], slip: float = 0.0) -> bool:
    """Return whether `claim` is the mean of `logged`, allowing for rounding or truncation on both sides."""
    rounding = min(max(figure.unit for figure in logged), MAX_UNIT) / 2
    tolerance = max(min(claim.unit, MAX_UNIT), slip) + rounding
    return abs(claim.value - fmean(figure.value for figure in logged)) <= tolerance + 1e-12


def find_evidence(record: RecordFolder) -> Evidence:
    stated, groups = record.claims.stated_scores(), list(_candidate_sets(record))
    for (key, claim, _), candidates, slip in itertools.product(stated, groups, (0.0, MAX_SLIP)):
        if agreeing := [
            results for results in candidates if _agrees_with_claim(results, claim, record, slip)
        ]:
            nearest = min(agreeing, key=lambda results: _distance_from_claim(results, claim))
            return Evidence(nearest, claim, True, key, slips=slip > 0)
    results = [ScoredRun(run, run.last_score) for run in record.finished_runs]
    if stated and stated[0].is_sure:
        return Evidence(results, stated[0].figure, False, stated[0].key)
    return Evidence(results, None, False)


def runs_of_same_seed(run: LoggedRun, record: RecordFolder) -> list[LoggedRun]:
    """Return `run`, then the other runs of its seed, nearest in score first. They supply what it lacks."""

    def distance(other: LoggedRun) -> float:
        if not (run.final_scores and other.final_scores):
            return math.inf
        return abs(other.last_score.bpb.value - run.last_score.bpb.value)

    others = [other for other in record.runs if other is not run and other.seed == run.seed]
    return [run, *sorted(others if run.seed is not None else [], key=distance)]


def _candidate_sets(record: RecordFolder) -> Iterator[list[list[ScoredRun]]]:
    """Yield the sets of runs that a claim can stand for, in groups from the most to the least likely."""
    runs, listed = record.finished_runs, record.claims.listed_seeds
    scored = [entry for entry in listed if entry.val_bpb]
    # The likeliest runs are those whose scores the JSON lists by seed.
    matched = [_match_listed(scored, group) for group in _group_by_label(runs)]
    most = max(map(len, matched))
    yield [results for results in matched if len(results) == most]
    # Next come all runs, and then the runs of the listed seeds.
    listed_seeds = {entry.seed for entry in listed}
    for chosen in runs, [run for run in runs if run.seed in listed_seeds]:
        yield [group for group in _group_by_label(chosen) if len(group) == len(chosen)]
    # Only the later evaluations of saved models may have a line with the claim's label.
    yield [group for group in _group_by_label(runs) if len(group) > 1]
    # The claim may also be a single run's score.
    yield [[ScoredRun(run, score)] for run in runs for score in run.final_scores.values()]


def _group_by_label(runs: list[LoggedRun]) -> list[list[ScoredRun]]:
    """Group the final scores by their label. The last lines of the runs form one more group."""
    by_label: dict[str, list[ScoredRun]] = {}
    for run in runs:
        for label, score in run.final_scores.items():
            by_label.setdefault(label, []).append(ScoredRun(run, score))
    return [[ScoredRun(run, run.last_score) for run in runs], *by_label.values()]


def _match_listed(listed: list[ListedSeed], group: list[ScoredRun]) -> list[ScoredRun]:
    """Pair each listed score with the nearest run that agrees with it. A run serves one score only."""
    pairs = []
    for place, entry in enumerate(listed):
        assert entry.val_bpb
        for result in group:
            gap = abs(entry.val_bpb.value - result.score.bpb.value)
            # The first test only saves time: no figures that far apart agree.
            if gap <= 2 * MAX_UNIT and agrees(entry.val_bpb, [result.score.bpb], MAX_SLIP):
                pairs.append((gap, result.run.seed != entry.seed, place, result))
    matched: dict[int, ScoredRun] = {}
    used: set[LoggedRun] = set()
    for *_, place, result in sorted(pairs, key=lambda pair: pair[:3]):
        if place not in matched and result.run not in used:
            matched[place] = result._replace(listed=listed[place])
            used.add(result.run)
    return [matched[place] for place in sorted(matched)]


def _agrees_with_claim(results: list[ScoredRun], claim: Figure, record: RecordFolder, slip: float) -> bool:
    if not results:
        return False
    if agrees(claim, [result.score.bpb for result in results], slip):
        return True
    # A claim with many decimals may be the exact mean of listed scores that have fewer.
    listed = [
        entry.val_bpb
        for _, score, entry in results
        if entry and entry.val_bpb and agrees(entry.val_bpb, [score.bpb], slip)
    ]
    is_complete = len(listed) == len(record.claims.listed_seeds) > 1
    return is_complete and agrees(claim, [Figure(figure.value, 0) for figure in listed], slip)


def _distance_from_claim(results: list[ScoredRun], claim: Figure) -> tuple[bool, float]:
    """Prefer lines that give a loss, and then the mean whose distance plus rounding is least."""
    scores = [result.score for result in results]
    gap = abs(claim.value - fmean(score.bpb.value for score in scores))
    return not all(score.loss for score in scores), gap + max(score.bpb.unit for score in scores)
