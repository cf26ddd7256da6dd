"""scripts/download, against servers on loopback."""

import hashlib
import io
import json
import os
import subprocess
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest

CONTENT = bytes(range(256)) * 400
COMMIT = "c0ffee" + "0" * 34
MEMBERS = {"batch_1.bin": CONTENT, "names.txt": b"cat\ndog\n"}
SINGLE = {"config.json": b"{}", "vocab.txt": b"[PAD]\n", "model.safetensors": CONTENT}


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def git_blob_id(content):
    return subprocess.check_output(["git", "hash-object", "--stdin"], input=content).decode().strip()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.command, self.path, self.headers))
        status, headers, body = server.replies.get(self.path, (404, {}, b""))
        fault = server.faults.pop(0) if server.faults and self.command == "GET" else None
        if server.limited:
            status, headers, body = 429, server.limited.pop(0), b"slow down"
        elif isinstance(fault, int):
            status, body = fault, b"busy"
        elif status == 200 and server.has_ranges and "Range" in self.headers:
            first = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
            if first < len(body):
                headers = {**headers, "Content-Range": f"bytes {first}-{len(body) - 1}/{len(body)}"}
            status, body = 206 if first < len(body) else 416, body[first:]
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    """Each of `faults` spoils one GET: an HTTP status, or "cut" to hang up half way. Each of `limited` is
    the headers with which one request of any kind gets a 429."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.replies, self.requests, self.faults, self.has_ranges = {}, [], [], True
        self.limited = []

    def serve(self, path, content):
        self.replies[path] = (200, {}, content)

    def serve_model(self, name, files, store):
        """As the hub does: small files in place, and weights by a redirect to another server."""
        for file, content in files.items():
            headers = {"X-Repo-Commit": COMMIT}
            reply = (200, {**headers, "ETag": f'W/"{git_blob_id(content)}"'}, content)
            if file.endswith(".safetensors"):
                store.serve(f"/{sha256(content)}", content)
                link = {"X-Linked-Etag": f'"{sha256(content)}"', "Location": f"{store.url}/{sha256(content)}"}
                reply = (302, {**headers, **link, "ETag": '"of-the-redirect"'}, b"")
            for revision in ("main", COMMIT):
                self.replies[f"/{name}/resolve/{revision}/{file}"] = reply

    def header_values(self, name):
        return [headers[name] for _, _, headers in self.requests]


def running_server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


origin = pytest.fixture(running_server, name="origin")
mirror = pytest.fixture(running_server, name="mirror")
store = pytest.fixture(running_server, name="store")


@pytest.fixture
def download(repo, tmp_path, origin):
    """Runs the script with `origin` as the hub and as the home of the data set "set", which has one file."""

    def run(*arguments, status=0, file="a.json", content=CONTENT, **variables):
        listing = tmp_path / "list.txt"
        listing.write_text(f"set folder {sha256(content)} {origin.url}/files/{file}\n")
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path),
            "HF_ENDPOINT": origin.url,
            "DSTRAIN_DATASET_LIST": str(listing),
            **variables,
        }
        command = [repo / "scripts/download", *arguments]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
        )
        assert result.returncode == status, result.stderr
        return result

    return run


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if not path.name.startswith(".")}


def cached_files(home, name):
    """What Hugging Face's own library finds, offline."""
    cache = home / ".cache/huggingface/hub"
    assert not huggingface_hub.scan_cache_dir(cache).warnings
    return files_in(huggingface_hub.snapshot_download(name, cache_dir=cache, local_files_only=True))


def test_a_file_is_fetched_once_and_again_only_if_damaged(download, origin, tmp_path):
    origin.serve("/files/a.json", CONTENT)
    folder = tmp_path / "data/folder"
    assert download("set").stdout == f"{folder}\n"
    assert "already there" in download("set").stderr
    assert len(origin.requests) == 1
    (folder / "a.json").write_bytes(CONTENT[:-1])
    assert "will be replaced" in download("set").stderr
    assert files_in(folder) == {"a.json": CONTENT}


def test_a_corrupt_file_is_refused_and_not_kept(download, origin, tmp_path):
    origin.serve("/files/a.json", CONTENT[:-1] + b"x")
    assert sha256(CONTENT) in download("set", status=1).stderr
    assert files_in(tmp_path / "data/folder") == {}


@pytest.mark.parametrize(
    ("faults", "has_ranges", "ranges"),
    [
        (["cut", "cut"], True, [None, "bytes=51200-", "bytes=76800-"]),
        (["cut"], False, [None, "bytes=51200-", None]),
        ([503], True, [None, None]),
    ],
)
def test_a_broken_transfer_is_continued(download, origin, tmp_path, faults, has_ranges, ranges):
    origin.serve("/files/a.json", CONTENT)
    origin.faults, origin.has_ranges = list(faults), has_ranges
    download("set")
    assert files_in(tmp_path / "data/folder") == {"a.json": CONTENT}
    assert origin.header_values("Range") == ranges


@pytest.fixture
def clock(tmp_path):
    """A PATH whose sleep returns at once, and a function that lists the pauses."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/sleep").write_text(f'#!/bin/sh\necho "$1" >>"{tmp_path}/pauses"\n')
    (tmp_path / "bin/sleep").chmod(0o755)
    return f"{tmp_path}/bin:{os.environ['PATH']}", lambda: [
        *map(int, (tmp_path / "pauses").read_text().split())
    ]


@pytest.mark.parametrize("request_words", [["set"], ["model", "org/name"]], ids=["GET", "HEAD"])
def test_a_rate_limit_is_waited_out_for_as_long_as_the_server_says(
    download, origin, store, clock, request_words
):
    origin.serve("/files/a.json", CONTENT)
    origin.serve_model("org/name", SINGLE, store)
    origin.limited = [{"RateLimit": '"resolvers";r=0;t=280', "Retry-After": 5}, {"Retry-After": 40}]
    download(*request_words, PATH=clock[0])
    assert clock[1]() == [281, 41]


def test_a_rate_limit_that_names_no_end_is_outlasted_and_an_endless_one_is_not(download, origin, clock):
    origin.serve("/files/a.json", CONTENT)
    origin.limited = [{}] * 20
    assert "HTTP 429" in download("set", status=1, PATH=clock[0]).stderr
    assert 300 < sum(clock[1]()) < 600
    origin.limited = [{"Retry-After": 86400}]
    assert "86400 seconds" in download("set", status=1, PATH=clock[0]).stderr


def test_a_failed_run_leaves_no_file_and_the_next_continues(download, origin, tmp_path):
    origin.serve("/files/a.json", CONTENT)
    origin.faults = ["cut", 403]
    download("set", status=1)
    assert list(files_in(tmp_path / "data/folder")) == ["a.json.incomplete"]
    download("set")
    assert origin.header_values("Range")[-1] == "bytes=51200-"
    assert files_in(tmp_path / "data/folder") == {"a.json": CONTENT}


@pytest.mark.parametrize("leftover", [b"wrong", CONTENT, CONTENT + b"long"], ids=["wrong", "whole", "long"])
def test_any_leftover_part_ends_in_the_right_file(download, origin, tmp_path, leftover):
    origin.serve("/files/a.json", CONTENT)
    (tmp_path / "d").mkdir()
    (tmp_path / "d/a.json.incomplete").write_bytes(leftover)
    download("set", "--dir", "d")
    assert files_in(tmp_path / "d") == {"a.json": CONTENT}


def test_a_missing_file_is_named_and_not_retried(download, origin, tmp_path):
    assert f"{origin.url}/files/a.json answered HTTP 404" in download("set", status=1).stderr
    assert len(origin.requests) == 1
    assert files_in(tmp_path / "data/folder") == {}


def test_a_mirror_replaces_the_origin(download, origin, mirror, tmp_path):
    mirror.serve("/copy/a.json", CONTENT)
    download("set", f"--mirror={mirror.url}/copy/", "--dir", "-a 'b' $c")
    download("set", "--dir", "second", DSTRAIN_MIRROR=f"{mirror.url}/copy")
    download("set", "--dir", "third", "--mirror", (tmp_path / "second").as_uri())
    assert files_in(tmp_path / "-a 'b' $c") == files_in(tmp_path / "third") == {"a.json": CONTENT}
    assert not origin.requests


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("squad", "train-v1.1.json"),
        ("squad2", "train-v2.0.json"),
        ("cifar10", "cifar-10-binary.tar.gz"),
        ("cifar100", "cifar-100-binary.tar.gz"),
        ("wikitext2", "wikitext-2-v1.zip"),
        ("wikitext103", "wikitext-103-v1.zip"),
    ],
)
def test_a_mirror_cannot_replace_an_official_file(download, mirror, name, file):
    mirror.serve(f"/{file}", CONTENT)
    result = download(name, "--mirror", mirror.url, status=1, DSTRAIN_DATASET_LIST="")
    assert f"{file} does not have the checksum" in result.stderr


def packed(file):
    buffer = io.BytesIO()
    if file.endswith(".zip"):
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in MEMBERS.items():
                archive.writestr(f"inner/{name}", content)
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            for name, content in MEMBERS.items():
                member = tarfile.TarInfo(f"inner/{name}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize("file", ["a.tar.gz", "a.zip"])
def test_an_archive_is_unpacked_and_its_files_are_checked_later(download, origin, tmp_path, file):
    archive, folder = packed(file), tmp_path / "data/folder"
    origin.serve(f"/files/{file}", archive)
    for _ in range(2):
        download("set", file=file, content=archive)
        assert files_in(folder) == MEMBERS
        assert len(origin.requests) == 1
    (folder / "names.txt").write_bytes(b"cat\n")
    download("set", file=file, content=archive)
    assert files_in(folder) == MEMBERS


def sharded(*shards):
    index = {"weight_map": {f"tensor.{i}": shard for i, shard in enumerate(shards)}}
    files = {"config.json": b"{}", "model.safetensors.index.json": json.dumps(index).encode()}
    return files | {shard: CONTENT + shard.encode() for shard in shards}


@pytest.mark.parametrize("files", [SINGLE, sharded("a.safetensors", "b.safetensors", "a.safetensors")])
def test_hugging_face_finds_a_fetched_model(download, origin, store, tmp_path, files):
    origin.serve_model("org/name", {**files, "pytorch_model.bin": b"pickle"}, store)
    assert files_in(download("model", "org/name").stdout.strip()) == files
    assert cached_files(tmp_path, "org/name") == files
    origin.requests.clear()
    download("model", "org/name")
    assert {method for method, _, _ in origin.requests} == {"HEAD"}
    assert [path for _, path, _ in origin.requests if COMMIT not in path] == [
        "/org/name/resolve/main/config.json"
    ]


def test_a_renamed_model_is_followed(download, origin, store, tmp_path):
    origin.serve_model("org/name", SINGLE, store)
    for path in list(origin.replies):
        origin.replies[path.removeprefix("/org")] = (307, {"Location": path}, b"")
    download("model", "name")
    assert cached_files(tmp_path, "name") == SINGLE


def test_a_tokenizer_comes_without_weights_and_a_folder_holds_plain_files(download, origin, store, tmp_path):
    origin.serve_model("org/name", SINGLE, store)
    download("tokenizer", "org/name", HF_HOME=str(tmp_path / "hf"))
    assert set(files_in(tmp_path / "hf/hub/models--org--name/snapshots" / COMMIT)) == {
        "config.json",
        "vocab.txt",
    }
    download("model", "org/name", "--dir", "plain")
    assert files_in(tmp_path / "plain") == SINGLE
    assert not (tmp_path / ".cache").exists()


def test_a_tokenizer_json_is_enough_and_comes_with_its_template(download, origin, store, tmp_path):
    files = {
        "tokenizer.json": b"{}",
        "chat_template.jinja": b"{{ messages }}",
        "generation_config.json": b"{ }",
        "preprocessor_config.json": b"{  }",
    }
    origin.serve_model("org/name", files, store)
    download("tokenizer", "org/name")
    assert cached_files(tmp_path, "org/name") == files


@pytest.mark.parametrize("file", ["vocab.txt", "model.safetensors"])
def test_a_model_with_a_corrupt_file_is_never_found(download, origin, store, tmp_path, file):
    origin.serve_model("org/name", SINGLE, store)
    server, path = (
        (origin, f"/org/name/resolve/{COMMIT}/{file}")
        if file == "vocab.txt"
        else (store, f"/{sha256(CONTENT)}")
    )
    server.replies[path] = (*server.replies[path][:2], b"corrupt")
    assert f"{file} does not have the checksum" in download("model", "org/name", status=1).stderr
    assert not list(tmp_path.rglob("refs/main"))
    assert not list(tmp_path.rglob(file))


def test_the_token_goes_to_the_hub_and_nowhere_else(download, origin, mirror, store):
    origin.serve_model("org/name", SINGLE, store)
    mirror.serve_model("org/other", SINGLE, store)
    results = [
        download("model", "org/name", HF_TOKEN="secret"),
        download("model", "org/other", "--mirror", mirror.url, HF_TOKEN="secret"),
    ]
    assert set(origin.header_values("Authorization")) == {"Bearer secret"}
    assert set(mirror.header_values("Authorization")) == set(store.header_values("Authorization")) == {None}
    assert not any("secret" in result.stderr for result in results)


def test_a_model_that_cannot_be_used_is_refused_with_the_cause(download, origin, store):
    origin.serve_model("org/pickled", {"config.json": b"{}", "pytorch_model.bin": b"pickle"}, store)
    origin.serve_model("org/escaping", sharded("../../a.safetensors"), store)
    origin.serve("/org/static/resolve/main/config.json", b"{}")
    origin.replies["/org/gated/resolve/main/config.json"] = (401, {}, b"")
    assert "no safetensors weights" in download("model", "org/pickled", status=2).stderr
    assert "vocab.txt" in download("tokenizer", "org/pickled", status=2).stderr
    assert "outside its folder" in download("model", "org/escaping", status=1).stderr
    assert "cannot be verified" in download("model", "org/static", status=1).stderr
    assert "HF_TOKEN" in download("model", "org/gated", status=2).stderr
    assert "check the name" in download("model", "org/absent", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "choose one of set, model NAME"),
        (["sett"], "choose set, model NAME"),
        (["model"], "give a name"),
        (["model", "../x"], "not a hub name"),
        (["set", "--dir"], "needs a value"),
        (["set", "--mirror", "copy"], "must begin with"),
        (["set", "--force"], "unknown option"),
    ],
)
def test_a_wrong_command_fetches_nothing(download, origin, arguments, message):
    assert message in download(*arguments, status=2).stderr
    assert not origin.requests
