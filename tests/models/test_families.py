"""What holds for every decoder family. test_families_against_peers.py has the half that needs PyTorch."""

import json
import pkgutil
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import budwood as bw
from budwood import nn
from budwood.errors import FormatError, UnsupportedError
from budwood.lora.formats.peft import save_peft
from budwood.models import load_model
from budwood.models.architectures import ARCHITECTURES, ENCODERS, WRAPPERS
from budwood.models.loading.weights import find_slots
from budwood.nn.parameter import dense
from support.families import FAMILIES, LONG_FROM, TEXT_MODELS, make_family, make_family_adapter
from support.plain_models import cached_logits, random_tokens
from support.toy_models import drain

HYBRIDS = ["qwen3_5_text", "lfm2", "lfm3", "gemma4_text", "mistral"]
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("family") / request.param, request.param)


@pytest.fixture
def three_threads():
    before = bw.get_num_threads()
    bw.set_num_threads(3)
    yield
    bw.set_num_threads(before)


def test_the_suite_has_every_family():
    assert set(ARCHITECTURES) | set(WRAPPERS) == set(FAMILIES)
    for model_type, place in (ARCHITECTURES | ENCODERS).items():
        assert pkgutil.resolve_name(f"budwood.models.architectures.{place}").model_type == model_type


@pytest.mark.usefixtures("three_threads")
def test_any_schedule_gives_the_same_bits(folder, tmp_path):
    index = FAMILIES.index(folder.name)
    rng, weights = random.Random(index), ["auto", "int8", "int4"][index % 3]
    adapters = {"a": make_family_adapter(tmp_path / "a", load_model(folder))}
    stem, requests = random_tokens(11) * 30, []
    for length, n, adapter in [
        (1, 1, None),
        (31, 2, "a"),
        (LONG_FROM - 9, 1, None),
        (150, 1, "a"),
        (250, 2, None),
    ]:
        config = bw.GenerateConfig(
            max_tokens=12, temperature=0.7, seed=length, n=n, logprobs=3, ignore_eos=True
        )
        requests.append((stem[:length], config, adapter))

    alone = bw.LLM(folder, weights=weights, adapters=adapters, prefix_cache=False, threads=1)
    expected = [alone.generate([prompt], config, adapter=adapter) for prompt, config, adapter in requests]
    assert expected[1] != alone.generate([requests[1][0]], requests[1][1])

    cached = accepted = rejected = 0
    # The draft runs without adapters, so it is often wrong. Small steps would leave it no room.
    for threads, draft, steps in [(2, None, [13, 45]), (3, alone, [100, 200])]:
        speculation = bw.SpeculativeConfig(k=rng.randint(2, 5), adaptive=False)
        llm = bw.LLM(
            folder, weights=weights, adapters=adapters, threads=threads, draft=draft, speculation=speculation
        )
        scheduler = llm.scheduler(bw.SchedulerLimits(max_step_tokens=rng.choice(steps)))
        for _ in ("cold", "warm"):
            order = rng.sample(range(len(requests)), len(requests))
            ids = {i: scheduler.submit(*requests[i][:2], adapter=requests[i][2]) for i in order}
            results = drain(scheduler)
            assert [results[ids[i]] for i in range(len(requests))] == expected
        scheduler.clear_cache()
        stats = scheduler.stats()
        assert stats.kv_pages_used == stats.kv_pages_cached == 0
        assert llm.model.replay_obstacle is None
        cached, accepted = cached + stats.cached_tokens, accepted + stats.speculation.accepted
        rejected += stats.speculation.proposed - stats.speculation.accepted
    assert min(cached, accepted, rejected) > 0


def test_preemption_changes_no_bit(folder):
    llm = bw.LLM(folder)
    layout = llm.model.kv_spec.layout()
    config = bw.GenerateConfig(max_tokens=70, n=4, seed=0, temperature=1, logprobs=0, ignore_eos=True)
    limits = bw.SchedulerLimits(kv_bytes=layout.peak_pages(128, 512) * layout.page_bytes)
    scheduler = llm.scheduler(limits)
    request = scheduler.submit(prompt := random_tokens(40), config)
    assert drain(scheduler)[request] == llm.generate([prompt], config)
    assert scheduler.stats().preemptions > 0


def test_replay_and_chunks_give_the_bits_of_one_eager_pass(folder):
    model, tokens = load_model(folder), random_tokens(90)
    cache = nn.KVCache(model.kv_spec, dtype="f32")
    with bw.no_grad():
        eager = model.forward(nn.Batch([tokens], sequences=[_ := cache.sequence()]), cache).numpy()
        uncached = model.forward(nn.Batch([tokens])).numpy()
    assert_array_equal(cached_logits(model, tokens, [1, 2, 29, 1, 40, 17]), eager)
    assert model.replay_obstacle is None
    assert_allclose(uncached, eager, rtol=0, atol=1e-4)


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantised_weights_compute_what_they_hold(folder, weights):
    model, plain, tokens = load_model(folder, weights), load_model(folder), random_tokens(40)
    formats = set()
    for slot, twin in zip(find_slots(model).values(), find_slots(plain).values(), strict=True):
        formats.add(getattr(slot.value, "format", None))
        setattr(twin.module, twin.attribute, nn.Parameter(dense(slot.value), requires_grad=False))
    assert weights in formats
    errors = np.abs(cached_logits(model, tokens) - cached_logits(plain, tokens)).max(1)
    assert np.median(errors) < 0.02  # the median, as rounding may send one token to another expert


def test_a_screen_leaves_the_greatest_logit_as_it_was(folder):
    screened, tokens = bw.LLM(folder, weights="int4", compute="fast").model, random_tokens(40)
    assert screened.lm_head.weight.large_inputs
    whole = load_model(folder, "int4", compute="fast")
    assert_array_equal(cached_logits(screened, tokens).max(1), cached_logits(whole, tokens).max(1))


def test_checkpointing_changes_no_gradient(folder):
    gradients = []
    for checkpointing in (False, True):
        model = load_model(folder, trainable=True)
        model.checkpointing = checkpointing
        model.loss(
            nn.Batch([random_tokens(30), random_tokens(7)], logit_rows=[9, 29, 36]), bw.tensor([3, 4, 5])
        ).backward()
        gradients.append([p.grad.numpy() for p in model.parameters() if p.grad is not None])
    for plain, recomputed in zip(*gradients, strict=True):
        assert_allclose(recomputed, plain, rtol=0, atol=1e-5 * max(1, np.abs(plain).max()))


def test_a_saved_model_and_a_copy_compute_the_same(folder, tmp_path):
    model, tokens = load_model(folder), random_tokens(9)
    model.save_pretrained(tmp_path / "saved")
    copy, slots = model.with_config(model.config), find_slots(model)
    for name, slot in find_slots(copy).items():
        setattr(slot.module, slot.attribute, slots[name].value)
    for other in (load_model(tmp_path / "saved"), copy):
        assert_array_equal(cached_logits(other, tokens), cached_logits(model, tokens))


@pytest.mark.parametrize("prefix_cache", [False, True])
@pytest.mark.parametrize(
    ("family", "types"),
    [
        ("mistral", None),
        ("lfm3", ["conv", "sliding_attention"] * 2),
        ("qwen3_5_text", ["linear_attention"] * 3),
    ],
)
def test_windows_and_recurrences_do_not_grow_with_the_context(tmp_path, family, types, prefix_cache):
    folder = make_family(tmp_path, family, layer_types=types, max_position_embeddings=30_000)
    llm, peaks = bw.LLM(folder, prefix_cache=prefix_cache), []
    for length in (2_000, 20_000):
        scheduler, peak = llm.scheduler(), 0
        scheduler.submit(random_tokens(length), bw.GenerateConfig(max_tokens=2, **GREEDY))
        while not scheduler.idle:
            scheduler.step()
            stats = scheduler.stats()
            peak = max(peak, stats.kv_pages_used + stats.kv_pages_cached)
        peaks.append(peak)
    assert 0 < peaks[1] <= peaks[0] + 2  # the two end at different places within a page


def test_a_window_takes_a_prompt_that_is_longer_than_the_cache(tmp_path):
    llm, config = bw.LLM(make_family(tmp_path, "mistral")), bw.GenerateConfig(max_tokens=5, **GREEDY)
    scheduler = llm.scheduler(
        bw.SchedulerLimits(kv_bytes=8 * llm.model.kv_spec.page_bytes(), max_step_tokens=64)
    )
    request = scheduler.submit(prompt := random_tokens(900), config)
    assert drain(scheduler)[request] == llm.generate([prompt], config)


@pytest.mark.parametrize("family", HYBRIDS)
def test_prefixes_are_reused_where_prompts_end_and_part(tmp_path, family):
    llm = bw.LLM(make_family(tmp_path, family, max_position_embeddings=4096))
    document = random_tokens(1500)

    def ask(prompt):
        return llm.generate([prompt], bw.GenerateConfig(max_tokens=40, **GREEDY))[0]

    first = ask(document)
    assert ask(document).cached_tokens == 1472
    assert ask([*document, *first.token_ids, 5]).cached_tokens == 1536
    ask(document[:800] + random_tokens(400, 1))  # finds where they part
    assert ask(document[:800] + random_tokens(50, 2)).cached_tokens == 800


def test_a_sequence_that_outgrows_longrope_turns_all_its_tokens_anew(tmp_path):
    llm, prompt, rows = bw.LLM(make_family(tmp_path, "phi3")), random_tokens(LONG_FROM - 3), []
    keep = [lambda _, logits: rows.append(logits.copy())]
    (result,) = llm.generate([prompt], bw.GenerateConfig(max_tokens=6, logits_processors=keep, **GREEDY))
    assert_array_equal(rows, [llm.logits(prompt + result.token_ids[:count])[-1] for count in range(6)])


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("gemma4_text", "enable_moe_block", True),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "per_layer_config", {"1": {"sliding_window": 3}}),
        ("gemma4_text", "num_kv_shared_layers", 4),
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_text", "hidden_act", "relu"),
        ("qwen3_5_text", "linear_num_key_heads", 3),
        ("qwen3_5_moe_text", "norm_topk_prob", False),
        ("qwen3_moe", "num_experts", 10**9),
        ("qwen3_moe", "num_experts_per_tok", 7),
        ("lfm2", "block_use_swiglu", False),
        ("granite", "partial_rotary_factor", 0.5),
        ("phi3", "lm_head_bias", True),
    ],
)
def test_a_field_that_would_change_the_arithmetic_is_refused_by_name(tmp_path, family, field, value):
    path = make_family(tmp_path, family) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {field: value}))
    with pytest.raises((UnsupportedError, FormatError), match=field):
        load_model(tmp_path)


@pytest.mark.parametrize("family", TEXT_MODELS)
def test_a_damaged_field_gives_an_error_of_ours(tmp_path, family):
    path = make_family(tmp_path, family) / "config.json"
    config, rng = json.loads(path.read_text()), random.Random(family)
    for field in config:
        path.write_text(
            json.dumps(config | {field: rng.choice([None, -1, 0, 10**12, "x", [[]], {"a": 1}, 0.5])})
        )
        try:
            logits = cached_logits(load_model(tmp_path), [3, 4])
        except bw.BudwoodError:
            continue
        assert np.isfinite(logits).all()


def test_an_adapter_on_experts_is_refused_with_the_way_out(tmp_path):
    folder = make_family(tmp_path / "model", "qwen3_moe")
    factors = np.ones((2, 48), "f"), np.ones((40, 2), "f")
    module = bw.lora.Module.from_factors("model.layers.0.mlp.experts.1.up_proj", *factors, 1.0)
    (tmp_path / "adapter").mkdir()
    save_peft(tmp_path / "adapter", bw.lora.Adapter.of([module]))
    with pytest.raises(UnsupportedError, match=r"experts.*bake"):
        bw.LLM(folder, adapters={"a": tmp_path / "adapter"})


def test_what_prevents_replay_is_named(tmp_path, caplog):
    class Reordering(nn.Module):
        def forward(self, x):
            return x.flip(1)

    model = load_model(make_family(tmp_path, "llama"))
    norm, model.model.norm = model.model.norm, Reordering()
    with caplog.at_level("DEBUG", "budwood"):
        cached_logits(model, [3, 4])
    assert model.replay_obstacle.startswith("`flip` in test_families.py, line")
    assert model.replay_obstacle in caplog.text

    model.model.norm = norm
    hook = norm.register_forward_hook(lambda *_: None)
    cached_logits(model, [3, 4])
    assert model.replay_obstacle == "a hook on model.norm"

    hook.remove()
    cached_logits(model, [3, 4])
    assert model.replay_obstacle is None
