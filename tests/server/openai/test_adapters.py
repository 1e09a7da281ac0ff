import os
import shutil

import pytest

from budwood.generation import LLM
from support.serving import HELLO, finish, serving, wait_until

LOAD, UNLOAD, CHAT = "/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/v1/chat/completions"
SETTINGS = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
ASK = {"model": "live", "messages": HELLO, **SETTINGS}


@pytest.fixture
def live(tmp_path, folder, adapters):
    for name, path in adapters.items():
        shutil.copytree(path, tmp_path / "root" / name)
    shutil.copytree(adapters["a"], tmp_path / "root-other")
    with serving(LLM(folder), adapter_dir=tmp_path / "root") as server:
        yield server


def load(server, path, name="live", **more):
    return server.request(LOAD, {"lora_name": name, "lora_path": str(path), **more})


def text(response):
    return response.json["choices"][0]["message"]["content"]


def test_the_routes_are_off_by_default(server, adapters):
    for response in (load(server, adapters["a"]), server.request(UNLOAD, {"lora_name": "a"})):
        assert (response.status, "--adapter-dir" in response.text) == (403, True)


def test_a_running_request_keeps_its_weights(live, llm, tmp_path):
    expected = {name: llm.chat(HELLO, adapter=name, **SETTINGS).text for name in "ab"}
    assert expected["a"] != expected["b"]
    assert load(live, "a").status == 200
    assert [model.id for model in live.client.models.list()] == ["base", "live"]
    with live.held() as advance:
        first = live.begin(CHAT, ASK)
        advance(3)
        assert load(live, "b").status == 400
        assert load(live, tmp_path / "root" / "b", load_inplace=True).status == 200
        second = live.begin(CHAT, ASK)
        wait_until(lambda: live.scheduler.queued_count == 1)
        assert live.request(UNLOAD, {"lora_name": "live"}).status == 200
        shutil.rmtree(tmp_path / "root")
    assert [text(finish(first)), text(finish(second))] == [expected["a"], expected["b"]]
    assert [live.request(CHAT, ASK).status, live.request(UNLOAD, {"lora_name": "live"}).status] == [404, 404]


def test_nothing_outside_the_folder_is_loaded(live, tmp_path):
    root, other = tmp_path / "root", tmp_path / "root-other"
    (root / "link").symlink_to(other)
    (root / "a" / "adapter_model.safetensors").unlink()
    (root / "a" / "adapter_model.safetensors").symlink_to(other / "adapter_model.safetensors")
    for path in (other, "../root-other", "../absent", "link", "a", "b/../../root-other", "."):
        response = load(live, path)
        assert (response.status, "leads outside" in response.text) == (400, True), path
    (root / "inside").symlink_to(root / "b")
    assert load(live, "inside").status == 200


def test_a_failed_load_changes_nothing(live, tmp_path):
    root = tmp_path / "root"
    load(live, "a")
    before = text(live.request(CHAT, ASK))
    (root / "b" / "adapter_model.safetensors").write_bytes(b"damaged")
    (root / "piped").mkdir()
    os.mkfifo(root / "piped" / "adapter_config.json")
    for path, status in (("b", 400), ("piped", 400), ("a\0", 400), ("x" * 300, 400), ("owner/name", 404)):
        assert load(live, path, load_inplace=True).status == status, path
    assert [load(live, "a", "base").status, live.request(UNLOAD, {"lora_name": "base"}).status] == [400, 400]
    assert text(live.request(CHAT, ASK)) == before
