"""The store keeps checkpoints on a real S3 server, also through failures and outages."""

import asyncio
import contextlib
import http.client
import http.server
import sys
import threading
import tracemalloc

import numpy as np
import pytest

from tests.store.helpers import NAME, PATH, SPEC, load, loaded_value, save, store_with_run
from tests.store.services import PASSWORD
from tinsmith.core.checkpoints import SaveOptions
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.core.weights import ModelState, Weights
from tinsmith.store.store import Store

FILES = [
    "adapter_config.json",
    "adapter_model.safetensors",
    "optimizer.safetensors",
    "tinsmith.json",
]
ID = "a" * 32


@pytest.fixture
def relay(s3, bucket, monkeypatch):
    """A proxy between the store and S3, which answers 403 if `relay.refuses(method, path)`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if server.refuses(self.command, self.path):
                return self.send_error(403)
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", s3.port)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                reply = upstream.getresponse()
                self.send_response_only(reply.status)
                for name, value in reply.getheaders():
                    if name != "Transfer-Encoding":
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(reply.read())

        do_GET = do_PUT = do_POST = do_DELETE = forward

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.refuses = lambda method, path: False
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_checkpoint_is_kept_replaced_and_expired_in_the_bucket_alone(
    s3, bucket, tmp_path, caplog
):
    clock = [1000.0]
    with store_with_run(tmp_path, checkpoints_base=bucket) as store:
        save(store, 10, id=ID)
    assert s3.keys(bucket) == [f"{ID}/{name}" for name in FILES]
    with contextlib.closing(Store(tmp_path, lambda: clock[0], checkpoints_base=bucket)) as store:
        assert load(store).optimizer.exp_avg_sq[NAME].tolist() == [[12] * 3] * 2
        save(store, 20, overwrite=True, ttl_seconds=3600)
        assert (loaded_value(store), len(s3.keys(bucket))) == (20, len(FILES))
        clock[0] += 3600
        asyncio.run(store.sweep())
    assert (s3.keys(bucket), list(tmp_path.rglob("*.safetensors")), caplog.text) == ([], [], "")


def test_a_file_of_many_parts_comes_back_whole_and_is_never_whole_in_memory(bucket, tmp_path):
    array = np.arange(2**24, dtype=np.float32).reshape(2, -1)

    async def run(store):
        await store.save(PATH, "base", ModelState(Weights(SPEC, {NAME: array})), SaveOptions())
        async with (
            store.hold(PATH) as checkpoint,
            store.open(checkpoint, optimizer=False) as reader,
        ):
            streamed = sum(
                [len(chunk) async for chunk in store.stream(checkpoint, FILES[1], 0, array.nbytes)]
            )
            return streamed, tracemalloc.get_traced_memory()[1], await reader.state()

    with store_with_run(tmp_path, checkpoints_base=bucket) as store:
        tracemalloc.start()
        try:
            streamed, peak, read = asyncio.run(run(store))
        finally:
            tracemalloc.stop()
    assert np.array_equal(read.weights.tensors[NAME], array)
    assert peak < 0.75 * streamed


def test_a_failed_upload_leaves_nothing_and_keeps_the_old_checkpoint(s3, bucket, relay, tmp_path):
    with store_with_run(tmp_path, checkpoints_base=bucket) as store:
        save(store, 10, id=ID)
        relay.refuses = lambda method, path: "optimizer" in path and "partNumber=2" in path
        with pytest.raises(
            UserError, match=f"^the server could not write {PATH}: the bucket refused the [^/]*$"
        ):
            save(store, 20, columns=2**20, overwrite=True)
        assert loaded_value(store) == 10
    assert s3.keys(bucket) == [f"{ID}/{name}" for name in FILES]
    assert s3.client.list_multipart_uploads(Bucket="runs").get("Uploads", []) == []


@pytest.mark.parametrize("restart", [False, True])
def test_files_that_an_outage_left_go_at_the_next_sweep_or_start(
    s3, bucket, relay, tmp_path, restart
):
    with store_with_run(tmp_path, checkpoints_base=bucket) as store:
        save(store, 10)
        relay.refuses = lambda method, path: True
        with pytest.raises(UserError, match=f"cannot load checkpoint {PATH}: the bucket refused"):
            load(store)
        asyncio.run(store.delete(PATH))
        asyncio.run(store.sweep())
        with pytest.raises(NotFoundError):
            load(store)
        relay.refuses = lambda method, path: False
        assert len(s3.keys(bucket)) == len(FILES)
        if not restart:
            asyncio.run(store.sweep())
    if restart:
        Store(tmp_path, checkpoints_base=bucket).close()
    assert (s3.keys(bucket), list((tmp_path / "unfinished").iterdir())) == ([], [])


def test_unknown_files_are_named_and_kept_until_a_repeated_save_replaces_them(
    s3, bucket, tmp_path, caplog
):
    for key in (f"{ID}/stale", "notes/today"):
        s3.client.put_object(
            Bucket="runs", Key=f"{bucket.removeprefix('s3://runs/')}/{key}", Body=b"text"
        )
    with store_with_run(tmp_path, checkpoints_base=bucket) as store:
        assert caplog.messages == [
            f"{bucket}/{ID} is not in the database. Delete it if you do not need it."
        ]
        assert len(s3.keys(bucket)) == 2
        save(store, 10, id=ID)
    assert s3.keys(bucket) == [*(f"{ID}/{name}" for name in FILES), "notes/today"]


def test_a_local_folder_that_is_copied_to_a_bucket_opens_there(s3, bucket, tmp_path):
    with store_with_run(tmp_path) as store:
        save(store, 10, id=ID)
    for file in (tmp_path / "checkpoints" / ID).iterdir():
        key = f"{bucket.removeprefix('s3://runs/')}/{ID}/{file.name}"
        s3.client.put_object(Bucket="runs", Key=key, Body=file.read_bytes())
        file.unlink()
    with contextlib.closing(Store(tmp_path, checkpoints_base=bucket)) as store:
        assert loaded_value(store) == 10


def test_a_profile_supplies_the_keys(s3, bucket, tmp_path, monkeypatch):
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    lines = [f"{name.lower()} = {s3.environment[name]}" for name in names]
    (tmp_path / "config").write_text("\n".join(["[profile lab]", *lines]))
    for name in names:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with pytest.raises(UserError, match="no AWS credentials were found"):
        Store(tmp_path, checkpoints_base=bucket)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    with store_with_run(tmp_path, checkpoints_base=bucket) as store:
        save(store, 10)
    assert len(s3.keys(bucket)) == len(FILES)


@pytest.mark.parametrize(
    ("base", "changes", "message"),
    [
        ("s3://absent/x", {}, "the bucket does not exist"),
        (
            "s3://runs",
            {"AWS_SECRET_ACCESS_KEY": f"{PASSWORD}2"},
            "refused the server's credentials.*SignatureDoesNot",
        ),
        ("s3://runs", {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, "cannot be reached"),
        (f"s3://smith:{PASSWORD}@runs", {}, "no keys or options"),
        ("ftp://runs", {}, "must be a folder, or s3://"),
        ("", {}, "must be a folder"),
    ],
)
def test_a_bucket_that_cannot_be_used_is_refused_at_the_start(
    bucket, tmp_path, monkeypatch, base, changes, message
):
    for name, value in changes.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=message) as caught:
        Store(tmp_path, checkpoints_base=base)
    assert PASSWORD not in str(caught.value)


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "aws"), ("gs", "gcp"), ("az", "azure")])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, scheme, extra):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(UserError, match=rf"tinsmith\[{extra}\]"):
        Store(tmp_path, checkpoints_base=f"{scheme}://runs")
