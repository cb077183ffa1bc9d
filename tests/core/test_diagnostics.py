"""The warnings, and what keeps a run's text from acting on a terminal."""

import logging

import pytest

from tests.dashboard.run_folders import HEALTHY
from tinsmith.cli import log
from tinsmith.core.diagnostics import DiagnosticsMonitor
from tinsmith.trainer.tracking.display import evaluation_table

EQUAL = {"groups/constant": 4, "grad_norm": 0}


@pytest.mark.parametrize(
    ("metrics", "words"),
    [
        ({}, None),
        (EQUAL, "equal rewards"),
        # A KL term alone has a gradient.
        (EQUAL | {"grad_norm": 0.1, "advantage/abs": 0}, "equal rewards"),
        (EQUAL | {"grad_norm": 0.1, "advantage/abs": 0.3}, None),  # a teacher or a critic
        ({"truncated": 0.6}, "cut off"),
        ({"gap/mean": 0.1}, "disagree"),
        ({"gap/mean": 0.1, "staleness/max": 2}, None),
        ({"rollouts/failed": 2, "rollouts/timed_out": 1}, "keeps raising"),
        ({"rollouts/failed": 2, "rollouts/timed_out": 2}, None),
        ({"grad_norm": 0}, "change nothing"),
    ],
)
def test_each_failure_has_its_own_warning(metrics, words):
    findings = DiagnosticsMonitor(1).observe(1, HEALTHY | metrics)
    assert [words in str(finding) for finding in findings] == ([True] if words else [])


def test_a_warning_needs_three_steps_in_five_and_comes_once_for_each_streak():
    monitor = DiagnosticsMonitor()
    shows = "x....x.x.xxxx.....xxx"
    begun = [
        step
        for step, mark in enumerate(shows, 1)
        if monitor.observe(step, {"truncated": mark == "x"})
    ]
    (finding,) = monitor.findings.values()
    assert (begun, finding.first, finding.last, finding.count) == ([10, 21], 6, 21, 9)


def test_escape_sequences_are_spelled_out():
    record = logging.makeLogRecord({"msg": "a\x1b[2J\x9b\rb"})
    assert log._formatter.format(record).endswith(r"a\x1b[2J\x9b\rb")
    assert evaluation_table({"eval/\x1b]0;x/reward": 1}, "").columns[1].header == r"\x1b]0;x"
