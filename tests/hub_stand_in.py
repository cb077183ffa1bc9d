"""A stand-in for the Hugging Face Hub on loopback, which the real `huggingface_hub` talks to."""

import contextlib
import hashlib
import http.server
import json
import os
import re
import threading
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

_REPO = r"(?P<repo>[^/]+/[^/]+)"


class HubError(Exception):
    """Ends a request with a status, and with the code by which the client tells errors apart."""

    def __init__(self, status, code, **details):
        self.details = details
        self.status = status
        self.code = code


class HubStandIn:
    """Repositories of models, each with its commits.

    A route is a method, a pattern for the path, and a function. That takes the request's handler
    and the pattern's groups, and returns a body (bytes, or a JSON value) and headers.
    """

    def __init__(self):
        self.commits = {}  # By repository and then by hash, oldest first: each file's bytes.
        self.requests = []  # The method and the path of each.
        self.environment = {}  # What points another process at the stand-in.
        self.routes = [
            ("GET", rf"/api/models/{_REPO}(/revision/(?P<revision>[^/]+))?", self._info),
            ("GET", rf"/api/models/{_REPO}/tree/(?P<revision>[^/]+)", self._tree),
            ("GET", rf"/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)", self._file),
        ]

    def commit(self, repo, files):
        """Adds a commit that has these files, given as a folder or as bytes by name."""
        if isinstance(files, Path):
            paths = filter(Path.is_file, files.rglob("*"))
            files = {str(path.relative_to(files)): path.read_bytes() for path in paths}
        commits = self.commits.setdefault(repo, {})
        sha = _digest(f"{repo}/{len(commits)}".encode())
        commits[sha] = dict(files)
        return sha

    def files(self, repo, revision=None):
        """Returns the hash of a revision, by default the newest, and its files."""
        if repo not in self.commits:
            raise HubError(404, "RepoNotFound")
        commits = self.commits[repo]
        sha = next(reversed(commits)) if revision in (None, "main") else revision
        if sha not in commits:
            raise HubError(404, "RevisionNotFound")
        return sha, commits[sha]

    def downloaded(self):
        """Returns the names of the files that have been downloaded."""
        paths = [path for method, path in self.requests if method == "GET" and "/resolve/" in path]
        return {path.split("/", 5)[5] for path in paths}

    def _info(self, request, repo, revision):
        sha, files = self.files(repo, revision)
        return {"id": repo, "sha": sha, "siblings": [{"rfilename": name} for name in files]}, {}

    def _tree(self, request, repo, revision):
        _, files = self.files(repo, revision)
        entries = [
            {"type": "file", "path": name, "size": len(content), "oid": _digest(content)}
            for name, content in files.items()
        ]
        return entries, {}

    def _file(self, request, repo, revision, name):
        sha, files = self.files(repo, revision)
        if name not in files:
            raise HubError(404, "EntryNotFound")
        return files[name], {"X-Repo-Commit": sha, "ETag": f'"{_digest(files[name])}"'}


class _Handler(http.server.BaseHTTPRequestHandler):
    def _answer(self):
        hub = self.server.hub
        path = unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status = 200
        try:
            body, headers = self._route(hub, path)
        except HubError as error:
            status = error.status
            body = {"error": error.code, **error.details}
            headers = {"X-Error-Code": error.code}
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def _route(self, hub, path):
        command = "GET" if self.command == "HEAD" else self.command
        for method, pattern, function in hub.routes:
            match = re.fullmatch(pattern, path)
            if match and method == command:
                return function(self, **match.groupdict())
        raise HubError(404, "NoSuchRoute")

    do_GET = do_HEAD = do_POST = do_PUT = _answer

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving_hub(home):
    """Yields a stand-in that this process and its children use, with their cache in `home`."""
    hub = HubStandIn()
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.hub = hub
    url = f"http://127.0.0.1:{server.server_port}"
    hub.environment = {
        "HF_ENDPOINT": url,
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_TOKEN": "hf_stand_in",
    }
    # The library reads the environment only as it is imported.
    settings = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with (
        server,
        mock.patch.dict(os.environ, hub.environment),
        mock.patch.multiple(constants, **settings),
        mock.patch.object(huggingface_hub.hf_api.api, "endpoint", url),
        # transformers keeps one client, with the endpoint that it was made under.
        mock.patch("transformers.utils.hub._hf_api", None, create=True),
    ):
        try:
            yield hub
        finally:
            server.shutdown()


def _digest(content):
    return hashlib.sha1(content).hexdigest()
