"""Finding models, with the real huggingface_hub talking to a mock hub on the loopback interface."""

import hashlib
import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import huggingface_hub.constants
import pytest

from budwood import LLM, export
from budwood.errors import DownloadError, FormatError, InvalidArgumentError, NotFoundError, WriteError
from budwood.io.hub import find_adapter, find_config, find_model, find_model_and_adapter
from budwood.io.hub.repository import cache_folder
from budwood.io.tables import find_data
from support.conversions import blocky_model, rewrite

NEEDED = {
    "config.json": b"{}",
    "generation_config.json": b"{ }",
    "tokenizer.json": b"{  }",
    "chat_template.jinja": b"{{ messages }}",
    "additional_chat_templates/tools.jinja": b"{{ tools }}",
    "model.safetensors": b"weights" * 100,
}
UNNEEDED = dict.fromkeys(
    ["pytorch_model.bin", "onnx/model.onnx", "vocab.json", "merges.txt", "modeling.py", "README.md"], b"x"
)


def sharded(*shards):
    index = json.dumps({"weight_map": {f"w{i}": shard for i, shard in enumerate(shards)}}).encode()
    files = {name: content for name, content in NEEDED.items() if name != "model.safetensors"}
    return files | {"model.safetensors.index.json": index} | {shard: shard.encode() for shard in shards}


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories = {}  # name: {branch or commit: (commit, files)}
        self.requests = []
        self.downloads = []
        self.gated = False
        self.status = None  # answers every request, if set
        self.refusal = ({"X-Error-Message": "Invalid credentials in Authorization header"}, b"")
        self.broken = None  # the file whose transfer breaks off

    def publish(self, name, files, branch="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.repositories.setdefault(name, {}).update({branch: (commit, files), commit: (commit, files)})
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, [unquote(part) for part in urlsplit(self.path).path.split("/")[1:]]
        hub.requests.append(self.path)
        if hub.status:
            return self.reply(hub.status, *hub.refusal)
        match parts:
            case ["api", "models" | "datasets", owner, name, "revision", revision]:
                file = None
            case [owner, name, "resolve", revision, *file_parts] | [
                "datasets",
                owner,
                name,
                "resolve",
                revision,
                *file_parts,
            ]:
                file = "/".join(file_parts)
            case _:
                return self.reply(404)
        revisions = hub.repositories.get(f"{owner}/{name}")
        if revisions is None:
            return self.reply(401)  # the hub does not tell an absent repository from a private one
        if revision not in revisions:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = revisions[revision]
        if file is None:
            listing = {"id": f"{owner}/{name}", "sha": commit, "siblings": [{"rfilename": f} for f in files]}
            return self.reply(200, body=json.dumps(listing).encode())
        if hub.gated and self.headers.get("Authorization") != "Bearer granted":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            hub.downloads.append(file)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}
        return self.reply(200, headers, files[file], cut=file == hub.broken)

    do_HEAD = do_GET

    def reply(self, status, headers=None, body=b"", cut=False):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(b"" if cut else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = MockHub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    for name in (
        "HF_HUB_OFFLINE",
        "TRANSFORMERS_OFFLINE",
        "HF_TOKEN",
        "HUGGING_FACE_HUB_TOKEN",
        "HF_ASSETS_CACHE",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_ENDPOINT", address)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    settings = {  # the library reads its environment once, when it is imported
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the library's retries
    monkeypatch.chdir(tmp_path)
    server.publish("owner/model", NEEDED | UNNEEDED)
    yield server
    server.shutdown()
    server.server_close()


def files_in(folder):
    return {str(item.relative_to(folder)): item.read_bytes() for item in folder.rglob("*") if item.is_file()}


def test_only_what_is_needed_is_fetched_into_the_librarys_own_cache(hub):
    folder = find_model("owner/model")
    assert files_in(folder) == NEEDED
    assert sorted(hub.downloads) == sorted(NEEDED)
    cached = huggingface_hub.try_to_load_from_cache("owner/model", "config.json", cache_folder())
    assert cached == str(folder / "config.json")


def test_a_cached_model_needs_neither_the_network_nor_the_library(hub):
    folder = find_model("owner/model")
    hub.requests.clear()
    program = """
import sys
from budwood.io.hub import find_model
print(find_model("owner/model"), "huggingface_hub" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == f"{folder} False"
    assert hub.requests == []


def test_revisions(hub):
    commit = hub.publish("owner/model", NEEDED | {"config.json": b"[2]"}, branch="refs/pr/2")
    proposed = find_model("owner/model", revision="refs/pr/2")
    assert (proposed / "config.json").read_bytes() == b"[2]"
    assert files_in(find_model("owner/model")) == NEEDED
    hub.requests.clear()
    assert find_model("owner/model@refs/pr/2") == find_model("owner/model", commit) == proposed
    assert hub.requests == []
    with pytest.raises(NotFoundError, match="no branch, tag or commit 'v9'"):
        find_model("owner/model", "v9")
    with pytest.raises(InvalidArgumentError, match="not a branch"):
        find_model("owner/model", "../../x")


def test_an_interrupted_download_is_never_taken_for_a_model_and_continues(hub):
    files = sharded("a.safetensors", "b.safetensors")
    hub.publish("owner/big", files | {"consolidated.safetensors": b"x"})
    hub.broken = "b.safetensors"
    for revision in ("main", hub.repositories["owner/big"]["main"][0]):
        with pytest.raises(DownloadError, match="try again"):
            find_model("owner/big", revision)
    hub.broken = None
    hub.downloads.clear()
    assert files_in(find_model("owner/big")) == files
    assert hub.downloads == ["b.safetensors"]


def test_a_deleted_blob_is_fetched_again(hub):
    (find_model("owner/model") / "model.safetensors").resolve().unlink()
    assert files_in(find_model("owner/model")) == NEEDED


def test_another_programs_partial_cache_is_completed(hub, monkeypatch):
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("owner/model", name, cache_dir=cache_folder())
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.warns(UserWarning, match="without any tokenizer"):
        assert set(files_in(find_model("owner/model"))) == {"config.json", "model.safetensors"}
    monkeypatch.delenv("HF_HUB_OFFLINE")
    assert files_in(find_model("owner/model")) == NEEDED


def cache_without_template(name):
    for file in ("config.json", "tokenizer.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(name, file, cache_dir=cache_folder())


def test_a_missing_template_is_fetched_from_the_cached_commit(hub, monkeypatch):
    cache_without_template("owner/model")
    hub.publish("owner/model", NEEDED | {"chat_template.jinja": b"later", "model.safetensors": b"later"})
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.warns(UserWarning, match="without any chat template.*HF_HUB_OFFLINE"):
        find_model("owner/model")
    monkeypatch.delenv("HF_HUB_OFFLINE")
    assert files_in(find_model("owner/model")) == NEEDED


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_model_with_no_template_is_asked_about_once(hub, monkeypatch):
    hub.publish("owner/base", {name: data for name, data in NEEDED.items() if "template" not in name})
    cache_without_template("owner/base")
    hub.requests.clear()
    folder = find_model("owner/base")
    assert hub.requests != []
    hub.requests.clear()
    assert find_model("owner/base") == folder
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert find_model("owner/base") == folder
    assert hub.requests == []


def test_a_cached_listing_reveals_a_missing_small_file(hub):
    folder = find_model("owner/model")
    (folder / "chat_template.jinja").unlink()
    listing = folder.parents[1] / "trees" / f"{folder.name}.json"
    listing.parent.mkdir(exist_ok=True)
    listing.write_text(json.dumps({"format_version": 1, "files": {name: {} for name in NEEDED}}))
    assert files_in(find_model("owner/model")) == NEEDED


def test_offline(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "true")
    with pytest.raises(DownloadError, match="HF_HUB_OFFLINE forbids"):
        find_model("owner/model")
    assert hub.requests == []


def test_gated(hub, monkeypatch):
    hub.gated = True
    with pytest.raises(DownloadError, match=r"gated: ask for access at http.*/owner/model.*HF_TOKEN"):
        find_model("owner/model")
    monkeypatch.setenv("HF_TOKEN", "granted")
    assert files_in(find_model("owner/model")) == NEEDED


@pytest.mark.parametrize(("status", "hint"), [(401, "token is wrong"), (429, "later"), (503, "later")])
def test_the_hubs_refusals(hub, status, hint):
    hub.status = status
    with pytest.raises(DownloadError, match=f"HTTP {status}.*{hint}"):
        find_model("owner/model")


@pytest.mark.parametrize("status", [403, 429])
@pytest.mark.parametrize(
    "refusal",
    [
        ({"X-Error-Message": "Not in your region"}, b""),
        ({"Content-Type": "application/json"}, b'{"error": "Not in your region"}'),
        ({"Content-Type": "text/plain"}, b"Not in\nyour region"),
    ],
)
def test_a_refusal_keeps_its_reason(hub, status, refusal):
    hub.status, hub.refusal = status, refusal
    with pytest.raises(DownloadError, match=rf"HTTP {status} \(Not in your region\)"):
        find_model("owner/model")


def test_no_network(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(DownloadError, match="check the connection") as caught:
        find_model("owner/model")
    assert "\n" not in str(caught.value)


def test_a_cache_that_cannot_be_written(hub):
    cache_folder().touch()
    with pytest.raises(WriteError, match="HF_HOME"):
        find_model("owner/model")


def test_a_wrong_name(hub):
    with pytest.raises(NotFoundError, match="neither a folder nor a hub model; check the spelling"):
        find_model("owner/modle")


@pytest.mark.parametrize("name", ["./model", "../model", "a/b/c", "out/", "my model", "a--b", "x" * 300])
def test_what_cannot_be_a_name_is_not_sent_to_the_hub(hub, name):
    with pytest.raises(NotFoundError, match="does not exist"):
        find_model(name)
    assert hub.requests == []


def test_a_folder_wins_over_a_name(hub, tmp_path):
    (tmp_path / "owner/model").mkdir(parents=True)
    (tmp_path / "owner/model/config.json").touch()
    assert find_model("owner/model").samefile(tmp_path / "owner/model")
    with pytest.raises(InvalidArgumentError, match="name the model's folder"):
        find_model("owner/model/config.json")
    with pytest.raises(NotFoundError, match="does not exist"):
        find_model((tmp_path / "owner/other").relative_to(tmp_path))
    assert hub.requests == []


def test_adapters_and_configs(hub):
    adapter = {
        "adapter_config.json": b"{}",
        "adapter_model.safetensors": b"low rank",
        "tokenizer.json": b"{}",
    }
    hub.publish("owner/adapter", adapter | UNNEEDED)
    assert files_in(find_adapter("owner/adapter")) == adapter
    with pytest.raises(NotFoundError, match="is an adapter, not a model"):
        find_model("owner/adapter")
    assert files_in(find_config("owner/model").parent) == {"config.json": b"{}"}
    assert files_in(find_model("owner/model")) == NEEDED


def test_repositories_that_are_no_use(hub):
    hub.publish("owner/gguf", {"model.gguf": b"x"})
    with pytest.raises(NotFoundError, match="only GGUF"):
        find_model("owner/gguf")
    hub.publish("owner/escape", sharded("../../x"))
    with pytest.raises(FormatError, match="outside its folder"):
        find_model("owner/escape")


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("XDG_CACHE_HOME", "x/huggingface/hub"),
        ("HF_HOME", "x/hub"),
        ("HF_HUB_CACHE", "x"),
        ("UNUSED", ".cache/huggingface/hub"),
    ],
)
def test_where_the_cache_is(monkeypatch, tmp_path, variable, expected):
    for name in ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, "~/x")
    assert cache_folder() == tmp_path / expected


def test_an_adapter_leads_to_its_base(hub):
    config = b'{"base_model_name_or_path": "owner/model"}'
    hub.publish(
        "owner/adapter",
        {"adapter_config.json": config, "adapter_model.safetensors": b"low rank", "tokenizer.json": b"{}"},
    )
    assert find_model_and_adapter("owner/model") == ("owner/model", None)
    assert find_model_and_adapter("owner/adapter") == ("owner/model", find_adapter("owner/adapter"))
    hub.requests.clear()
    assert find_model_and_adapter("owner/adapter")[0] == "owner/model"
    assert hub.requests == []


def test_a_data_sets_files_are_found_by_name_and_fetched_once(hub):
    names = [
        "data/train-00000-of-00002.parquet",
        "data/train-00001-of-00002.parquet",
        "en/test.csv",
        "de/test.csv",
    ]
    hub.publish("owner/rows", {name: name.encode() for name in names} | {"README.md": b""})

    def found(name, *splits):
        return [path.read_text() for path in find_data(name, *splits)]

    assert found("owner/rows", "valid", "train") == names[:2] == hub.downloads
    assert found("owner/rows/en", "test") == found("hf://datasets/owner/rows/en/test.csv") == names[2:3]
    hub.requests.clear()
    assert found("owner/rows", "train") == names[:2]
    with pytest.raises(InvalidArgumentError, match=r"both de/test\.csv and en/test\.csv"):
        found("owner/rows", "test")
    assert [path.name for path in find_data("mistyped/train.jsonl", "train")] == ["train.jsonl"]
    assert hub.requests == []
    with pytest.raises(NotFoundError, match="nor a hub data set"):
        found("owner/absent", "train")


def test_a_gguf_model_is_named_by_its_type(hub, tmp_path):
    file = export(blocky_model(tmp_path / "base"), tmp_path / "model.gguf").path
    (tmp_path / "Q8_0").mkdir()
    rewrite(file, tmp_path / "Q8_0" / "m-Q8_0.gguf", split_max_tensors=12)
    parts = {f"Q8_0/{part.name}": part.read_bytes() for part in (tmp_path / "Q8_0").iterdir()}
    others = dict.fromkeys(["mmproj-F16.gguf", "m-BF16.gguf", "m-Q4_K_M.gguf"], b"x")
    hub.publish("owner/local", parts | others | {"model.f16.gguf": file.read_bytes()})
    assert LLM("owner/local:q8_0").model.model_type == LLM("owner/local:F16").model.model_type == "llama"
    assert hub.downloads == [*sorted(parts), "model.f16.gguf"]
    hub.requests.clear()
    find_model("owner/local:Q8_0")
    assert not hub.requests
    for name in ("owner/local", "owner/local:Q4_K", "owner/local:K_M"):
        with pytest.raises(NotFoundError, match="BF16, Q4_K_M, Q8_0, f16"):
            find_model(name)
