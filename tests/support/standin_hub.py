"""A Hugging Face Hub on loopback that misbehaves on demand.

    with StandinHub() as hub, hub.as_endpoint(scratch):   # this process and its children now use it
        hub.publish("org/m", folder)                      # a new commit on "main"
        hub.shape("org/m", latency=0.05, bandwidth=20e6)
        hub.fault("org/m", "cut", method="GET", match="00002", at=1000, times=1)
        hub.requests("org/m")                             # what was asked, and how much was sent

Weights redirect to `/cdn/` as LFS files do, with Range and If-Range. `hub.prefix(repo)` serves the same files as a
plain mirror would, and the routes that AI Studio's SDK uses are there too. After `hub.xet = True`, weights are also
served over Xet (huggingface.co/docs/xet), for the real hf_xet client. `StandinHub(certificate)` speaks TLS.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import ssl
import sys
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qs, quote, unquote, urlsplit

LFS_SUFFIXES = (".safetensors", ".bin", ".pdparams")
CHUNK = 64 * 1024
REPO = r"(?P<repo>[^/]+/[^/]+)"
ROUTES = {
    "info": rf"/api/models/{REPO}(/revision/(?P<revision>[^/]+))?/?",
    "tree": rf"/api/models/{REPO}/tree/(?P<revision>[^/]+)/?",
    "contents": rf"/api/v1/repos/{REPO}/contents/(?P<name>.*)",
    "media": rf"/api/v1/repos/{REPO}/media/(?P<name>.+)",
    "xet_token": rf"/api/models/{REPO}/xet-read-token/(?P<revision>[^/]+)",
    "reconstruction": rf"/cas/{REPO}/v1/reconstructions/(?P<name>\w+)",
    "xorb": rf"/cas/{REPO}/xorbs/(?P<name>\w+)",
    "cdn": rf"/cdn/{REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)",
    "resolve": rf"/(datasets/|spaces/)?{REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)",
}


class File:
    def __init__(self, name, data):
        self.data, self.lfs = data, name.endswith(LFS_SUFFIXES)
        self.oid = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        self.etag = hashlib.sha256(data).hexdigest() if self.lfs else self.oid

    @functools.cached_property
    def xorb(self):
        """Chunks that are not compressed, each after a header of: version, stored size, scheme, size."""
        chunks = [self.data[start : start + CHUNK] for start in range(0, len(self.data), CHUNK)]
        return b"".join(2 * (b"\0" + len(chunk).to_bytes(3, "little")) + chunk for chunk in chunks)

    def details(self):
        size = len(self.data)
        if not self.lfs:
            return {"blobId": self.oid, "size": size}
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{self.etag}\nsize {size}\n".encode()
        lfs = {"sha256": self.etag, "size": size, "pointerSize": len(pointer)}
        return {"blobId": File("pointer", pointer).oid, "size": size, "lfs": lfs}


def folders_of(names):
    return sorted({name.rpartition("/")[0] for name in names} - {""})


@dataclass
class Request:
    repo: str | None
    method: str
    path: str
    headers: object
    status: int | None = None
    sent: int = 0


class StandinHub:
    def __init__(self, certificate=None):
        self.xet = False
        self.most_siblings, self.page_size = None, 1000  # the Hub cuts `siblings` short, and pages the tree
        self.commits, self.refs, self.shapes, self.tokens = {}, {}, {}, {}
        self.closing, self.stalls_end = threading.Event(), threading.Event()
        self._faults, self._log, self._lock = [], [], threading.Lock()
        self._server = Server(("127.0.0.1", 0), Handler)
        self._server.hub = self
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.url = self.cdn_url = f"{'https' if certificate else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repo, files, branch="main", token=None):
        """Commit a folder or a dict of bytes, and return the hash. `branch=None` moves no branch; `token` gates it."""
        if not isinstance(files, dict):
            files = {p.relative_to(files).as_posix(): p.read_bytes() for p in Path(files).rglob("*") if p.is_file()}
        files = {name: File(name, files[name]) for name in sorted(files)}
        commit = hashlib.sha1(repr([(name, file.etag) for name, file in files.items()]).encode()).hexdigest()
        self.commits[repo, commit], self.refs[repo, branch], self.tokens[repo] = files, commit, token
        return commit

    def prefix(self, repo):
        return f"{self.url}/cdn/{repo}/resolve/main"

    def shape(self, repo, latency=0.0, bandwidth=None):
        """Seconds added to every request, and bytes a second on each connection."""
        self.shapes[repo] = (latency, bandwidth)

    def fault(self, repo, kind, method=None, match="", times=None, skip=0, **options):
        """Misbehave on requests whose path matches, `times` times or for ever, after letting `skip` through.

        The kinds, with their options: status(code, headers), hang, cut(at), stall(at), corrupt, body(data),
        headers(set), ignore_range, ignore_if_range, move(commit). In `set`, None drops a header. A stall lasts
        until `stalls_end` is set.
        """
        with self._lock:
            self._faults.append(dict(options, repo=repo, kind=kind, method=method, match=match, times=times, skip=skip))

    def clear_faults(self):
        with self._lock:
            self._faults.clear()

    def requests(self, repo=None, clear=False):
        with self._lock:
            found = [request for request in self._log if repo in (None, request.repo)]
            if clear:
                self._log.clear()
        return found

    def receive(self, request):
        """Log a request, and return the faults that fire on it by kind."""
        fired = {}
        with self._lock:
            self._log.append(request)
            for fault in self._faults:
                aimed = fault["repo"] == request.repo and fault["method"] in (None, request.method)
                if not aimed or fault["times"] == 0 or not re.search(fault["match"], request.path):
                    continue
                if fault["skip"]:
                    fault["skip"] -= 1
                    continue
                if fault["times"]:
                    fault["times"] -= 1
                fired[fault["kind"]] = fault
        return fired

    @contextlib.contextmanager
    def as_endpoint(self, home, timeout=30):
        """Be the Hub of this process and its children, with all caches under the scratch folder `home`."""
        from huggingface_hub import constants, file_download, hf_api, utils
        from transformers.utils import hub as transformers_hub

        shared = {
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_ASSETS_CACHE": str(home / "assets"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_XET_CACHE": str(home / "xet"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_ETAG_TIMEOUT": timeout,
            "HF_HUB_DOWNLOAD_TIMEOUT": timeout,
        }
        environment = {name: str(value) for name, value in shared.items()}
        environment |= {"HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "0", "HF_XET_TELEMETRY_ENABLED": "0"}
        environment |= {"HF_ENDPOINT": self.url, "HF_TOKEN": "", "TRANSFORMERS_OFFLINE": "", "no_proxy": "127.0.0.1"}
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        # A session remembers whether it was made offline, and its connections.
        forget_sessions = getattr(utils, "close_session", None) or utils.reset_sessions
        with (
            mock.patch.dict(os.environ, environment),
            mock.patch.multiple(constants, ENDPOINT=self.url, HUGGINGFACE_CO_URL_TEMPLATE=template, **shared),
            # Copies that were made at import; the second only by early releases.
            mock.patch.object(hf_api.api, "endpoint", self.url),
            mock.patch.object(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, create=True),
            # transformers 5 keeps one client, with the endpoint that was set when it was first used.
            mock.patch.object(transformers_hub, "_hf_api", None, create=True),
            mock.patch.object(transformers_hub, "_is_offline_mode", False, create=True),  # transformers 4's copy
        ):
            forget_sessions()
            try:
                yield
            finally:
                forget_sessions()

    def close(self):
        self.closing.set()
        self.stalls_end.set()
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], ConnectionError | ssl.SSLError):  # clients get killed on purpose
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        hub, url = self.server.hub, urlsplit(self.path)
        matches = ((route, re.fullmatch(pattern, url.path)) for route, pattern in ROUTES.items())
        route, fields = next(((route, match.groupdict()) for route, match in matches if match), (None, {}))
        repo = fields.get("repo")
        self.record = Request(repo, self.command, url.path, self.headers)
        self.fired = hub.receive(self.record)
        latency, self.bandwidth = hub.shapes.get(repo, (0, None))
        time.sleep(latency)
        if "hang" in self.fired or hub.closing.is_set():
            hub.closing.wait(60)
            self.close_connection = True
            return None
        if fault := self.fired.get("status"):
            return self.send(fault["code"], headers=fault.get("headers"))
        if fault := self.fired.get("move"):
            hub.refs[repo, "main"] = fault["commit"]
        if repo not in hub.tokens:
            return self.send(404, headers={"X-Error-Code": "RepoNotFound"})
        if route in ("reconstruction", "xorb"):
            return self.answer_as_xet_storage(route, repo, fields["name"])
        token = (self.headers["Authorization"] or "").rpartition(" ")[2]
        if route != "cdn" and hub.tokens[repo] not in (None, token):
            # A careless server, which echoes what it was sent.
            return self.send(403, headers={"X-Error-Code": "GatedRepo", "X-Error-Message": f"Not for {token}."})
        revision = unquote(fields.get("revision") or parse_qs(url.query).get("ref", ["main"])[0])
        commit = hub.refs.get((repo, revision), revision)
        if (files := hub.commits.get((repo, commit))) is None:
            return self.send(404, headers={"X-Error-Code": "RevisionNotFound"})
        return self.answer(route, repo, commit, files, unquote(fields.get("name") or ""))

    do_HEAD = do_POST = do_GET

    def answer(self, route, repo, commit, files, name):
        if route == "info":
            details = "blobs=true" in self.path.lower()
            siblings = [{"rfilename": name, **(file.details() if details else {})} for name, file in files.items()]
            return self.send_json({"id": repo, "sha": commit, "siblings": siblings[: self.server.hub.most_siblings]})
        if route == "xet_token":
            access = {"casUrl": f"{self.server.hub.url}/cas/{repo}", "accessToken": "xet", "exp": 2**32}
            names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
            return self.send(200, json.dumps(access).encode(), dict(zip(names, access.values(), strict=True)))
        if route == "tree":
            return self.send_tree(files)
        if route == "contents" and not name:
            return self.send_json(
                [{"type": "file", "path": n, "size": len(f.data), "oid": f.oid} for n, f in files.items()]
            )
        headers = {"X-Repo-Commit": commit, "Accept-Ranges": "bytes"}
        if (file := files.get(name)) is None:
            return self.send(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        if route == "contents":
            return self.send_json(
                {"name": name, "path": name, "sha": file.oid, "last_commit_sha": commit, "size": len(file.data)}
            )
        if file.lfs and route != "cdn":
            location = f"{self.server.hub.cdn_url}/cdn/{repo}/resolve/{commit}/{quote(name)}?signature=secret"
            linked = {"X-Linked-Etag": f'"{file.etag}"', "X-Linked-Size": len(file.data), "Location": location}
            if self.server.hub.xet:
                token_url = f"{self.server.hub.url}/api/models/{repo}/xet-read-token/{commit}"
                linked |= {"X-Xet-Hash": file.etag, "Link": f'<{token_url}>; rel="xet-auth"'}
            return self.send(302, headers=headers | linked)
        return self.send_file(file.data, headers | {"ETag": f'"{file.etag}"'})

    def send_tree(self, files):
        url = urlsplit(self.path)
        entries = [{"type": "directory", "path": folder, "oid": "0" * 40} for folder in folders_of(files)]
        for name, file in files.items():
            details = file.details()
            lfs = {"lfs": {"oid": file.etag, "size": len(file.data), "pointerSize": 130}} if file.lfs else {}
            entries.append({"type": "file", "path": name, "size": details["size"], "oid": details["blobId"]} | lfs)
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        end = start + self.server.hub.page_size
        link = f'<{self.server.hub.url}{url.path}?recursive=true&cursor={end}>; rel="next"'
        self.send_json(entries[start:end], {"Link": link if end < len(entries) else None})

    def answer_as_xet_storage(self, route, repo, file_hash):
        """Each file is one xorb, and the file's SHA-256 stands in for both of their Xet hashes."""
        hub = self.server.hub
        file = next(file for files in hub.commits.values() for file in files.values() if file.etag == file_hash)
        if route == "xorb":
            return self.send_file(file.xorb, {"ETag": f'"{file_hash}"'})
        start = int(re.match(r"bytes=(\d+)", self.headers["Range"] or "bytes=0")[1])
        if start >= len(file.data):
            return self.send(416)
        chunks = {"start": 0, "end": -(-len(file.data) // CHUNK)}
        url, span = f"{hub.url}/cas/{repo}/xorbs/{file_hash}?signature=secret", {"start": 0, "end": len(file.xorb) - 1}
        return self.send_json(
            {
                "offset_into_first_range": start,
                "terms": [{"hash": file_hash, "unpacked_length": len(file.data), "range": chunks}],
                "fetch_info": {file_hash: [{"range": chunks, "url": url, "url_range": span}]},
            }
        )

    def send_file(self, data, headers):
        if "corrupt" in self.fired:
            data = data[:-1] + bytes([data[-1] ^ 0x40])
        if "body" in self.fired:
            data = self.fired["body"]["data"]
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        stale = self.headers["If-Range"] not in (None, headers["ETag"]) and "ignore_if_range" not in self.fired
        if not span or stale or "ignore_range" in self.fired:
            return self.send(200, data, headers)
        first, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
        if first > last:
            return self.send(416, headers={"Content-Range": f"bytes */{len(data)}"})
        headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        return self.send(206, memoryview(data)[first : last + 1], headers)

    def send_json(self, value, headers=None):
        data = self.fired["body"]["data"] if "body" in self.fired else json.dumps(value).encode()
        self.send(200, data, {"Content-Type": "application/json", **(headers or {})})

    def send(self, status, body=b"", headers=None):
        self.record.status = status
        self.send_response(status)
        headers = {**(headers or {}), "Content-Length": len(body), **self.fired.get("headers", {}).get("set", {})}
        for key, value in headers.items():
            if value is not None:
                self.send_header(key, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        body, start = memoryview(body), time.monotonic()
        if "cut" in self.fired and self.fired["cut"]["at"] < len(body):
            body, self.close_connection = body[: self.fired["cut"]["at"]], True
        for offset in range(0, len(body), CHUNK):
            piece = body[offset : offset + CHUNK]
            if "stall" in self.fired and offset >= self.fired["stall"]["at"]:
                self.server.hub.stalls_end.wait(120)
            if self.bandwidth:
                time.sleep(max(0, start + (offset + len(piece)) / self.bandwidth - time.monotonic()))
            self.record.sent += len(piece)  # first, so that the log is complete when the client has the bytes
            self.wfile.write(piece)
