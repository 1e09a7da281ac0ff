"""Stripping keeps the tensors' bytes."""

from budwood import lora
from support.adapters import DOWN, UP, Q, assert_changes, kohya, peft_folder, write


def test_strip_keeps_the_bytes_and_drops_what_is_private(tmp_path):
    private = dict.fromkeys(
        ("ss_tag_frequency", "ss_datasets", "modelspec.author", "new_trainer_field"), "secret"
    )
    source = write(tmp_path / "a", kohya("x", UP, DOWN, 1), private | {"ss_network_dim": "2", "ss_seed": "7"})
    assert lora.strip(source, tmp_path / "b", keep=["*seed"]).removed == sorted(private)
    before, after = lora.analyze(source), lora.analyze(tmp_path / "b")
    assert before.hashes["data_sha256"] == after.hashes["data_sha256"]
    assert after.adapter.metadata == {"ss_network_dim": "2", "ss_seed": "7"}

    folder = peft_folder(
        tmp_path / "c", {Q: (UP, DOWN)}, lora_alpha=6, base_model_name_or_path="/home/secret/m"
    )
    (folder / "README.md").write_text("secret")
    lora.strip(folder, tmp_path / "d")
    assert not any(b"secret" in path.read_bytes() for path in (tmp_path / "d").iterdir())
    assert_changes(tmp_path / "d", {Q: 3 * UP @ DOWN})


def test_one_wildcard_to_keep_is_not_a_list_of_letters(tmp_path):
    source = write(tmp_path / "a", kohya("x", UP, DOWN, 1), {"ss_seed": "7", "ss_datasets": "secret"})
    assert lora.strip(source, tmp_path / "b", keep="*seed").removed == ["ss_datasets"]
