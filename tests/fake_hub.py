"""A small Hub on loopback, answering the requests that huggingface_hub makes (without Xet uploads)."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from hf_xet import hash_files

TOKEN, READ_TOKEN = "hf_write_0123456789", "hf_read_0123456789"
REPO = r"(?P<repo>[^/]+/[^/]+)"


class Reply(Exception):
    def __init__(self, status, code="", body=None, headers=()):
        self.status, self.body = status, body or {"error": "refused"}
        self.headers = dict(headers) | ({"X-Error-Code": code} if code else {})


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".data"))


def git_hash(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def xet_hash(content):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content)
        return hash_files([file.name])[0].hash


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    commits: dict = field(default_factory=dict)
    blobs: dict = field(default_factory=dict)

    @property
    def head(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        self.commits[hashlib.sha1(os.urandom(8)).hexdigest()] = files
        self.blobs |= {sha256(content): content for content in files.values()}


def describe(name, content, xet_only):
    entry = {"type": "file", "path": name, "size": len(content), "oid": git_hash(content)}
    if is_large(name):
        # The client copies small files through itself, so these claim to be large.
        lfs = {"oid": sha256(content), "size": len(content), "pointerSize": 134}
        entry |= {"xetHash": xet_hash(content)} if xet_only else {"lfs": lfs, "xetHash": sha256(content)[::-1]}
    return entry


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def serve(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        self.body, self.extra = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        hub.log.append(f"{self.command} {path}")
        try:
            for pattern, faults in hub.faults.items():
                if faults and re.search(pattern, hub.log[-1]):
                    if (fault := faults.pop(0)) == "drop":
                        return
                    raise fault if isinstance(fault, Reply) else Reply(fault)
            for pattern, route in ROUTES.items():
                if match := re.fullmatch(pattern, hub.log[-1]):
                    status, result = 200, route(self, **match.groupdict())
                    break
            else:
                raise Reply(404)
        except Reply as reply:
            status, result, self.extra = reply.status, reply.body, self.extra | reply.headers
        content = result if isinstance(result, bytes) else json.dumps(result).encode()
        self.send_response(status)
        for name, value in (self.extra | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def find(self, name, write=False):
        repo = self.server.repos.get(name.lower())
        if not repo or repo.private and self.token not in (TOKEN, READ_TOKEN):
            raise Reply(404 if self.token else 401, "RepoNotFound")
        if write and self.token != TOKEN:
            raise Reply(403)
        return repo

    def at(self, name, revision):
        repo = self.find(name)
        if (commit := repo.head if revision in (None, "main") else revision) not in repo.commits:
            raise Reply(404, "RevisionNotFound")
        self.extra["X-Repo-Commit"] = commit
        return repo.commits[commit]

    def info(self, repo, revision):
        siblings = [{"rfilename": name} for name in self.at(repo, revision)]
        return {
            "id": repo,
            "sha": self.extra["X-Repo-Commit"],
            "private": self.find(repo).private,
            "siblings": siblings,
        }

    def tree(self, repo, revision, folder):
        if folder:
            raise Reply(404, "EntryNotFound")
        return [describe(*pair, self.server.xet_only) for pair in self.at(repo, revision).items()]

    def paths_info(self, repo, revision):
        found = [entry for entry in self.tree(repo, revision, None) if entry["path"].encode() in self.body]
        return [entry | {"size": 10**9} for entry in found]

    def resolve(self, repo, revision, name):
        if self.find(repo).gated:
            raise Reply(403, "GatedRepo")
        if name not in (files := self.at(repo, revision)):
            raise Reply(404, "EntryNotFound")
        self.extra["ETag"] = f'"{(sha256 if is_large(name) else git_hash)(files[name])}"'
        return files[name]

    def create(self):
        request = json.loads(self.body)
        name = f"{request['organization']}/{request['name']}"
        if self.token != TOKEN or name.lower() in self.server.repos:
            raise Reply(403 if self.token != TOKEN else 409)
        self.server.add(name, {}, private=request.get("visibility") == "private" or bool(request.get("private")))
        return {"url": f"{self.server.url}/{name}"}

    def preupload(self, repo):
        files, replies = self.find(repo, write=True).files, []
        for name in (entry["path"] for entry in json.loads(self.body)["files"]):
            oid = (sha256 if is_large(name) else git_hash)(files[name]) if name in files else None
            replies.append(
                {"path": name, "uploadMode": "lfs" if is_large(name) else "regular", "shouldIgnore": False, "oid": oid}
            )
        return {"files": replies}

    def batch(self, repo):
        blobs, objects = self.find(repo, write=True).blobs, json.loads(self.body)["objects"]
        for entry in objects:
            if entry["oid"] not in blobs:
                entry["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{repo}"}}
        return {"objects": objects}

    def put(self, repo):
        self.server.repos[repo.lower()].blobs[sha256(self.body)] = self.body
        return {}

    def duplicate(self, repo):
        request = json.loads(self.body)
        if not self.server.copies:
            return {"failed": [entry | {"error": "another storage region"} for entry in request["files"]]}
        target = self.find(request["target"]["name"], write=True)
        target.blobs |= {entry["sha256"]: self.find(repo).blobs[entry["sha256"]] for entry in request["files"]}
        return {"failed": []}

    def commit(self, repo):
        found = self.find(repo, write=True)
        files = dict(found.files)
        for key, value in ((line["key"], line["value"]) for line in map(json.loads, self.body.splitlines())):
            if key == "header" and value.get("parentCommit", found.head) != found.head:
                raise Reply(412)
            if key == "deletedFile":
                del files[value["path"]]
            elif key != "header":
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if key == "file" else found.blobs[value["oid"]]
                )
        found.commit(files)
        return {"commitUrl": f"{self.server.url}/{repo}/commit/{found.head}", "commitOid": found.head}


ROUTES = {
    "GET /api/whoami-v2": lambda _: {"name": "me"},
    "POST /api/validate-yaml": lambda _: {},
    "POST /api/repos/create": Handler.create,
    f"GET /api/models/{REPO}(?:/revision/(?P<revision>.+))?": Handler.info,
    f"GET /api/models/{REPO}/tree/(?P<revision>[^/]+)(?P<folder>/.+)?": Handler.tree,
    f"POST /api/models/{REPO}/paths-info/(?P<revision>.+)": Handler.paths_info,
    f"POST /api/models/{REPO}/preupload/main": Handler.preupload,
    f"POST /api/models/{REPO}/lfs-files/duplicate": Handler.duplicate,
    f"POST /api/models/{REPO}/commit/main": Handler.commit,
    f"POST /{REPO}.git/info/lfs/objects/batch": Handler.batch,
    f"PUT /blobs/{REPO}": Handler.put,
    f"(?:GET|HEAD) /{REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)": Handler.resolve,
}


class FakeHub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.repos, self.log, self.copies = f"http://127.0.0.1:{self.server_port}", {}, [], True
        self.xet_only = False  # Newer repositories list no SHA-256 for large files.
        self.faults = {}  # By a pattern of "METHOD /path": the statuses, or "drop", to answer with first.
        self.environment = {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
        self.environment |= {"HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        super().__exit__(*details)

    def add(self, name, files, **options):
        self.repos[name.lower()] = repo = Repo(**options)
        repo.commit({".gitattributes": b"", **files})
        return repo

    def cli(self, *arguments, cwd=None, **environment):
        """The command in a process of its own, since the client reads its endpoint at import."""
        command, environment = [sys.executable, "-m", "tokeneng", *map(str, arguments)], self.environment | environment
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, cwd=cwd)
        result.exit_code, result.output = result.returncode, result.stdout + result.stderr
        assert "Traceback" not in result.output and TOKEN not in result.output, result.output
        return result

    def moved_weights(self):
        return [line for line in self.log if line.startswith("PUT") or line.startswith("GET") and is_large(line)]
