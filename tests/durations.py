"""A pytest plug-in that starts the slowest test files first, by their recorded durations.

Each worker process takes a whole file at a time. If a slow file came last, one worker would run it
while the others had nothing to do. `make test ARGS=--record-durations` renews the record.
"""

import collections
import json
from pathlib import Path

import pytest

_RECORD = Path(__file__).with_suffix(".json")
_SHORTEST_RECORDED_SECONDS = 3
_seconds_by_file = collections.Counter()


def pytest_addoption(parser):
    parser.addoption(
        "--record-durations", action="store_true", help=f"Rewrite {_RECORD.name} from this run."
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        recorded = json.loads(_RECORD.read_text())
        items.sort(key=lambda item: -recorded.get(_file_of(item.nodeid), 0))


def pytest_runtest_logreport(report):
    _seconds_by_file[_file_of(report.nodeid)] += report.duration


def pytest_sessionfinish(session):
    config = session.config
    if config.getoption("record_durations") and not hasattr(config, "workerinput"):
        recorded = {
            file: round(seconds)
            for file, seconds in _seconds_by_file.most_common()
            if seconds >= _SHORTEST_RECORDED_SECONDS
        }
        _RECORD.write_text(json.dumps(recorded, indent=2) + "\n")


def _file_of(node_id):
    return node_id.partition("::")[0]
