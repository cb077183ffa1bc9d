"""Adds accounts, private repositories and uploads through LFS to the Hub's stand-in."""

import base64
import hashlib
import json

import yaml

from tests.hub_stand_in import HubError

USER = "me"
READ_ONLY_TOKEN = "hf_read_only"

_REPO = r"(?P<repo>[^/]+/[^/]+)"


class Uploads:
    """The token in `hub.environment` may write to the repositories of `USER`, and to no other."""

    def __init__(self, hub):
        self.private = set()
        self.large_files = {}  # By SHA-256.
        self.is_full = False
        self._hub = hub
        self._url = hub.environment["HF_ENDPOINT"]
        self._write_token = hub.environment["HF_TOKEN"]
        hub.routes[:0] = [
            ("GET", "/api/whoami-v2", self._whoami),
            ("GET", rf"/api/models/{_REPO}", self._info),
            ("GET", rf"/api/models/{_REPO}/auth-check/write", self._check_write),
            ("POST", "/api/repos/create", self._create),
            ("POST", "/api/validate-yaml", self._validate_card),
            ("POST", rf"/api/models/{_REPO}/preupload/main", self._choose_modes),
            ("POST", rf"/{_REPO}\.git/info/lfs/objects/batch", self._offer_uploads),
            ("PUT", r"/lfs/(?P<digest>\w+)", self._store),
            ("POST", rf"/api/models/{_REPO}/commit/main", self._commit),
        ]

    def _whoami(self, request):
        if _token(request) not in (self._write_token, READ_ONLY_TOKEN):
            raise HubError(401, "Unauthorized")
        return {"name": USER}, {}

    def _info(self, request, repo):
        sha, files = self._hub.files(repo)
        siblings = [{"rfilename": name} for name in files]
        return {"id": repo, "sha": sha, "private": repo in self.private, "siblings": siblings}, {}

    def _check_write(self, request, repo):
        if _token(request) != self._write_token or not repo.startswith(f"{USER}/"):
            raise HubError(403, "NoWriteAccess")
        return {}, {}

    def _create(self, request):
        body = json.loads(request.body)
        repo = f"{body['organization']}/{body['name']}"
        self._check_write(request, repo)
        if repo in self._hub.commits:
            raise HubError(409, "RepoExists", url=f"{self._url}/{repo}")
        self._hub.commit(repo, {".gitattributes": b""})
        if body.get("private") or body.get("visibility") == "private":
            self.private.add(repo)
        return {"url": f"{self._url}/{repo}"}, {}

    def _validate_card(self, request):
        metadata = yaml.safe_load(json.loads(request.body)["content"].split("---\n")[1])
        if "base_model" in metadata:
            self._hub.files(metadata["base_model"])
        return {}, {}

    def _choose_modes(self, request, repo):
        files = []
        for file in json.loads(request.body)["files"]:
            mode = "lfs" if file["path"].endswith((".safetensors", ".gguf")) else "regular"
            files.append({"path": file["path"], "uploadMode": mode, "shouldIgnore": False})
        return {"files": files}, {}

    def _offer_uploads(self, request, repo):
        self._check_write(request, repo)
        objects = json.loads(request.body)["objects"]
        for each in objects:
            each["actions"] = {"upload": {"href": f"{self._url}/lfs/{each['oid']}"}}
        return {"objects": objects}, {}

    def _store(self, request, digest):
        if self.is_full:
            raise HubError(413, "StorageLimitReached")
        self.large_files[hashlib.sha256(request.body).hexdigest()] = request.body
        return {}, {}

    def _commit(self, request, repo):
        self._check_write(request, repo)
        files = dict(self._hub.files(repo)[1])
        for operation in map(json.loads, request.body.splitlines()):
            value = operation["value"]
            if operation["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif operation["key"] == "lfsFile":
                files[value["path"]] = self.large_files[value["oid"]]
            elif operation["key"] == "deletedFile":
                del files[value["path"]]
        sha = self._hub.commit(repo, files)
        return {"commitUrl": f"{self._url}/{repo}/commit/{sha}", "commitOid": sha}, {}


def _token(request):
    return request.headers.get("Authorization", "").removeprefix("Bearer ")
