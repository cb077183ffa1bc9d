"""The real tensorboardX, and the real wandb offline, read back from the files that they write."""

import json
import os
import resource
import struct
import sys

import pytest

from tinsmith.core.errors import UserError
from tinsmith.trainer.tracking.trackers import Trackers, TrackingSettings

TENSORBOARD = TrackingSettings(tensorboard=True)


def events(run_dir):
    """A record is its length in 8 bytes, a checksum in 4, the event, and another checksum."""
    from tensorboardX.proto.event_pb2 import Event

    for file in sorted((run_dir / "tensorboard").iterdir()):
        data = file.read_bytes()
        while data:
            (length,) = struct.unpack_from("<Q", data)
            yield Event.FromString(data[12 : 12 + length])
            data = data[16 + length :]


def curves(run_dir):
    """As TensorBoard reads them: the start of a session drops that step and those after it."""
    points = []
    for event in events(run_dir):
        if event.session_log.status == event.session_log.START:
            points = [point for point in points if point[0] < event.step]
        points += [(event.step, value.tag, value.simple_value) for value in event.summary.value]
    return points


def test_tensorboard_has_each_step_at_once_and_a_resumed_run_replaces_the_lost_ones(tmp_path):
    with Trackers(TENSORBOARD, tmp_path, "id", {}, 1) as trackers:
        for step in (1, 2, 3):
            trackers.log(step, {"reward/mean": step / 4})
        assert curves(tmp_path) == [
            (1, "reward/mean", 0.25),
            (2, "reward/mean", 0.5),
            (3, "reward/mean", 0.75),
        ]
    with Trackers(TENSORBOARD, tmp_path, "id", {}, 2) as trackers:
        trackers.log(2, {"reward/mean": 1.0, "eval/pass@4": 0.5})
    assert curves(tmp_path) == [
        (1, "reward/mean", 0.25),
        (2, "reward/mean", 1.0),
        (2, "eval/pass@4", 0.5),
    ]


def test_a_file_that_cannot_grow_is_one_warning(tmp_path, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with Trackers(TENSORBOARD, tmp_path, "id", {}, 1) as trackers:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
        try:
            for step in range(1, 30):
                trackers.log(step, {"loss": 1.0})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        trackers.log(30, {"loss": 2.0})
    assert [message.split(" (")[0] for message in caplog.messages] == [
        "tracking.tensorboard failed"
    ]
    assert curves(tmp_path)[-1] == (30, "loss", 2.0)


def test_a_tracker_that_cannot_start_says_why(tmp_path):
    (tmp_path / "tensorboard").touch()
    with pytest.raises(UserError, match=r"tracking\.tensorboard cannot start: .*File exists"):
        Trackers(TENSORBOARD, tmp_path, "id", {}, 1).__enter__()


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    for place in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{place}_DIR", str(tmp_path / "home"))
    import wandb

    yield
    wandb.teardown()


def wandb_records(file):
    """After a header of 7 bytes, a record is a checksum in 4, its length in 2, a type in 1, and its
    content.
    """
    from wandb.proto.wandb_internal_pb2 import Record

    data = file.read_bytes()[7:]
    assert len(data) < 32000, "records would be split between blocks"
    while data:
        (length,) = struct.unpack_from("<H", data, 4)
        yield Record.FromString(data[7 : 7 + length])
        data = data[7 + length :]


def test_wandb_keeps_a_step_that_is_logged_again(tmp_path, offline_wandb):
    with Trackers(
        TrackingSettings(wandb="sums"), tmp_path, "abc123", {"lora": {"rank": 8}}, 1
    ) as trackers:
        for step, reward in [(1, 0.25), (2, 0.5), (1, 0.75)]:
            trackers.log(step, {"reward/mean": reward})

    def table(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    (file,) = tmp_path.glob("wandb/offline-run-*/run-abc123.wandb")
    records = list(wandb_records(file))
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, table(run.config.update)["lora"]) == ("sums", {"rank": 8})
    assert any(
        (record.metric.glob_name, record.metric.step_metric) == ("*", "step") for record in records
    )
    rows = [table(record.history.item) for record in records if record.HasField("history")]
    assert [(row["step"], row["reward/mean"]) for row in rows] == [(1, 0.25), (2, 0.5), (1, 0.75)]


def test_wandb_gets_no_secret_of_the_config_or_the_command_line(
    tmp_path, offline_wandb, monkeypatch
):
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    monkeypatch.setattr(
        sys, "argv", ["tinsmith", "train", "environment.config.mine.api_key=hush-1"]
    )
    config = {
        "environment": {
            "config": {"mine": {"api_key": "hush-1", "database": "postgresql://me:hush-2@db/shop"}}
        },
        "agent": {"config": {"env": {"SERVICE_SECRET": "hush-3", "PAGER": "shown-1"}}},
        "data": {"train": [{"source": "https://files/shown-2.jsonl?X-Amz-Signature=hush-4"}]},
        "judge": {"api_key_env": "shown-3", "headers": {"Authorization": "Bearer hush-5"}},
    }
    with Trackers(TrackingSettings(wandb="sums"), tmp_path, "abc123", config, 1) as trackers:
        trackers.log(1, {"loss": 1.0})
    assert os.environ["WANDB_ERROR_REPORTING"] == "false"
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    uploads = [folder / "run-abc123.wandb", *(folder / "files").glob("*.*")]
    sent = b"".join(file.read_bytes() for file in uploads)
    assert b"hush" not in sent
    assert all(shown in sent for shown in (b"shown-1", b"shown-2", b"shown-3", b"@db/shop"))


@pytest.mark.parametrize(
    ("key", "value", "module"), [("tensorboard", True, "tensorboardX"), ("wandb", "p", "wandb")]
)
def test_a_missing_extra_is_named(key, value, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    TrackingSettings().check_installed()
    with pytest.raises(UserError, match=rf"pip install 'tinsmith\[{key}\]'"):
        TrackingSettings.parse({key: value}).check_installed()


@pytest.mark.parametrize("project", ["", "team/project", True])
def test_wandb_takes_a_project(project):
    with pytest.raises(UserError, match=r"tracking\.wandb: should be"):
        TrackingSettings.parse({"wandb": project}, "tracking")
