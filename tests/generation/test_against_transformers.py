import numpy as np
import pytest

import budwood as bw
from budwood import _core
from support.tiny_models import make_adapter
from support.toy_models import Table, random_tokens

pytestmark = pytest.mark.compare


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.mark.parametrize("size", [5, 267, 49152])
def test_the_filters_keep_the_same_tokens_with_the_same_probabilities(torch, transformers, size):
    rng = np.random.default_rng(size)
    for _ in range(40):
        logits = rng.normal(0, rng.choice([1, 3, 6]), (1, size)).astype(np.float32)
        temperature, top_k = rng.choice([0.3, 1.0, 1.7]), int(rng.choice([0, 0, 1, 3, 40, 1000]))
        top_p, min_p = rng.choice([1.0, 0.95, 0.6, 0.1, 0.0]), rng.choice([0.0, 0.0, 0.02, 0.4])
        warpers = [transformers.TemperatureLogitsWarper(float(temperature))]
        warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
        warpers += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
        warpers += [transformers.MinPLogitsWarper(min_p)] if min_p else []
        # In f32, transformers' running sum over 49,152 tokens misplaces the edge of top-p.
        expected = transformers.LogitsProcessorList(warpers)(None, torch.tensor(logits).double())

        sampler = _core.Sampler(temperature, top_k, top_p, min_p, 0, 0)
        actual = _core.token_probabilities(bw.tensor(logits), 0, sampler).numpy().ravel()
        probabilities = expected.softmax(1).numpy()[0]
        visible = (probabilities > 1e-30) | (probabilities == 0)  # the others underflow in f32
        np.testing.assert_array_equal((actual > 0)[visible], (probabilities > 0)[visible])
        np.testing.assert_allclose(actual, probabilities, rtol=1e-4, atol=1e-9)


def test_bias_and_repetition_penalty_match(torch, transformers):
    model, seen = Table.random(), []
    keep = [lambda tokens, logits: seen.append((tokens, logits.copy()))]
    settings = {"logit_bias": {3: 2.5, 4: -1.0}, "repetition_penalty": 1.3, "logits_processors": keep}
    bw.generate(model, [3, 3, 5], bw.GenerateConfig(max_tokens=10, **settings))
    theirs = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor({(3,): 2.5, (4,): -1.0}),
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
        ]
    )
    for tokens, logits in seen:
        expected = theirs(torch.tensor([tokens]), torch.tensor(model.logits[tokens[-1:]]))
        np.testing.assert_allclose(logits, expected[0].numpy(), rtol=1e-6)


def test_a_mixed_batch_of_adapters_generates_what_peft_generates(torch, transformers, folder, tmp_path):
    peft = pytest.importorskip("peft")
    kinds = {
        "rslora": {"use_rslora": True},
        "patterns": {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"down_proj": 3}},
        "dora": {"use_dora": True},
        "ends": {"targets": ["embed_tokens", "lm_head"]},
    }
    adapters = {name: make_adapter(tmp_path / name, folder, **options) for name, options in kinds.items()}
    prompts = [random_tokens(5 + 11 * seed, seed) for seed in range(4)]
    llm = bw.LLM(folder, kv="f32", adapters=adapters)
    results = llm.generate(prompts, adapter=list(kinds), max_tokens=16, repetition_penalty=1.2, logprobs=0)
    for prompt, path, result in zip(prompts, adapters.values(), results, strict=True):
        model = peft.PeftModel.from_pretrained(
            transformers.AutoModelForCausalLM.from_pretrained(folder), path
        )
        theirs = model.generate(
            input_ids=torch.tensor([prompt]),
            max_new_tokens=16,
            repetition_penalty=1.2,
            return_dict_in_generate=True,
            output_logits=True,
        )
        tokens = theirs.sequences[0, len(prompt) :]
        logprobs = torch.cat(theirs.logits).log_softmax(1).gather(1, tokens[:, None])
        assert result.token_ids == tokens.tolist()
        assert result.logprobs == pytest.approx(logprobs.ravel().tolist(), abs=1e-4)
