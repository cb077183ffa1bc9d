"""Starts a real PostgreSQL and a real S3 server on loopback, from installed programs."""

import contextlib
import glob
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import pytest

from tests import needs
from tests.paths import ROOT
from tests.ports import free_port

PASSWORD = "tin-and-copper"
LOCAL_PROGRAMS = ROOT / ".venv" / "services" / "bin"


def find_program(name, package):
    folders = [os.environ["PATH"], str(LOCAL_PROGRAMS), *glob.glob("/usr/lib/postgresql/*/bin")]
    program = shutil.which(name, path=os.pathsep.join(folders))
    if not program:
        needs.lacking(f"needs `{name}`, from {package}")
    return Path(program).resolve()


def free_ports(count):
    ports = set()
    while len(ports) < count:
        ports.add(free_port())
    return list(ports)


def wait_for(attempt, process, log):
    """Calls `attempt` until it succeeds, and fails with the log if the server exits first."""
    for _ in range(1200):
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(Exception):
            return attempt()
        time.sleep(0.1)
    return attempt()


class Postgres:
    """A PostgreSQL server with one user, `smith`."""

    def __init__(self):
        self._programs = find_program("initdb", "PostgreSQL").parent
        # PostgreSQL will not run as root, and no other user can enter pytest's folders.
        self._folder = Path(tempfile.mkdtemp())
        self._as_user = {"cwd": self._folder} | ({"user": "nobody"} if os.geteuid() == 0 else {})
        self.port = free_port()
        (self._folder / "password").write_text(PASSWORD)
        if "user" in self._as_user:
            shutil.chown(self._folder, "nobody")
        flags = "-D data -U smith --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
        subprocess.run(
            [self._programs / "initdb", *flags.split()],
            check=True,
            capture_output=True,
            **self._as_user,
        )
        self.start()

    def start(self):
        flags = f"-D data -h 127.0.0.1 -p {self.port} -F -c unix_socket_directories="
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                [self._programs / "postgres", *flags.split()], stderr=log, **self._as_user
            )
        wait_for(lambda: self.execute("SELECT 1"), self._process, self._folder / "log")

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    def close(self):
        self.stop()
        shutil.rmtree(self._folder)

    def url(self, database):
        return f"postgresql://smith:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def execute(self, statement):
        import psycopg

        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self, options=""):
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)


class S3:
    """A SeaweedFS server with one bucket, `runs`."""

    def __init__(self, folder):
        import botocore.config
        import botocore.session

        weed = find_program("weed", "SeaweedFS")
        ports = free_ports(8)
        self.port = ports[0]
        self._ports = ports
        self.environment = {
            "AWS_ACCESS_KEY_ID": "smith",
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(folder / "none"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "none"),
        }
        keys = [{"accessKey": "smith", "secretKey": PASSWORD}]
        identity = {
            "name": "smith",
            "credentials": keys,
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
        names = [
            f"{part}.port{kind}"
            for part in ("s3", "master", "volume", "filer")
            for kind in ("", ".grpc")
        ]
        flags = [
            *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
            *("-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *(
                "-s3",
                "-s3.port.iceberg=0",
                "-s3.config=keys.json",
                "-filer.localSocket=filer",
                "-s3.localSocket=s3",
            ),
            *("-master.volumeSizeLimitMB=256", "-volume.max=100", "-volume.minFreeSpace=100MiB"),
        ]
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [weed, "server", *flags], cwd=folder, stdout=log, stderr=log, env={}
            )
        try:
            with pytest.MonkeyPatch.context() as patch:
                self.point_at(patch)
                config = botocore.config.Config(retries={"total_max_attempts": 1})
                self.client = botocore.session.get_session().create_client(
                    "s3", "us-east-1", config=config
                )
            wait_for(
                lambda: self.client.create_bucket(Bucket="runs"), self._process, folder / "log"
            )
            wait_for(
                lambda: self.client.put_object(Bucket="runs", Key="up", Body=b"1"),
                self._process,
                folder / "log",
            )
        except BaseException:
            self.close()
            raise

    def point_at(self, patch):
        """Replaces all of the user's AWS settings, so that no test can reach a real bucket."""
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in self.environment.items():
            patch.setenv(name, value)

    def keys(self, base):
        prefix = base.removeprefix("s3://runs/") + "/"
        listed = self.client.list_objects_v2(Bucket="runs", Prefix=prefix).get("Contents", [])
        return sorted(
            entry["Key"].removeprefix(prefix) for entry in listed if not entry["Key"].endswith("/")
        )

    def close(self):
        self._process.kill()
        self._process.wait()
        for port in self._ports:
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink()
