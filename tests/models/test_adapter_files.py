"""Which adapters' files a model can run."""

import subprocess
import sys

import numpy as np
import pytest

from budwood import lora
from budwood.errors import UnsupportedError
from budwood.lora.formats.peft import save_peft
from budwood.models.adapters import load_for_model
from support.adapters import DOWN, UP, Q, normal, peft_folder, write


def test_modules_survive_a_peft_folder_byte_for_byte(tmp_path):
    embedding = {"alpha": 3, "magnitude": normal(5, 4), "embedding": True}
    modules = [
        lora.Module.from_factors(Q, DOWN, UP, 2, alpha=4, magnitude=normal(2, 6)),
        lora.Module.from_factors("model.embed_tokens", normal(3, 3, 10), normal(4, 4, 3), 1, **embedding),
    ]
    save_peft(tmp_path / "a", lora.Adapter.of(modules))
    loaded = load_for_model(tmp_path / "a")
    for module in modules:
        pair = (loaded.modules[module.name], module)
        np.testing.assert_equal(*((m.factors(), m.scale, m.alpha, m.magnitude(), m.embedding) for m in pair))
    save_peft(tmp_path / "b", loaded)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


@pytest.mark.parametrize(
    ("name", "config", "extra"),
    [
        ("alora_invocation_tokens", {"alora_invocation_tokens": [1]}, {}),
        ("layer_replication", {"layer_replication": [[0, 1]]}, {}),
        ("target_parameters", {"target_parameters": ["experts"]}, {}),
        ("pissa", {"init_lora_weights": "pissa_niter_4"}, {}),
        ("vera", {"peft_type": "VERA"}, {}),
    ],
)
def test_a_model_refuses_what_it_cannot_reproduce(tmp_path, name, config, extra):
    with pytest.raises(UnsupportedError, match=name):
        load_for_model(peft_folder(tmp_path / "a", {Q: (UP, DOWN)}, extra, **config))


def test_a_saved_embedding_is_kept_only_if_it_is_not_the_models_own(tmp_path):
    weight = normal(2, 6, 4)
    folder = peft_folder(tmp_path / "a", {"lm_head": (UP, DOWN)}, {"lm_head.base_layer.weight": weight})
    for name, own, kept in (("same", weight, False), ("other", weight + 1, True)):
        adapter = load_for_model(folder, write(tmp_path / name, {"lm_head.weight": own}))
        assert ("base" in adapter.modules["lm_head"].tensors) == kept


def test_running_an_adapter_imports_no_toolkit():
    code = "import sys, budwood.models.adapters; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "budwood.lora.formats.reading" in loaded
    assert {"jinja2", "gguf", "torch", "ml_dtypes", "budwood.lora.report.analysis"}.isdisjoint(loaded)
