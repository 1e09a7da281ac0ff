"""lm-evaluation-harness scores a local task through the server, and transformers checks the scores."""

import pytest

from budwood.generation import LLM
from support.serving import serving

pytestmark = pytest.mark.compare
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")
lm_eval = pytest.importorskip("lm_eval")

QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "a kind of cheese", "Rome"], "answer": 0},
    {"question": "Two plus two equals", "choices": ["a purple horse", "four"], "answer": 1},
    {"question": "Apples grow on", "choices": ["the moon", "社区", "trees"], "answer": 2},
    {"question": "Water freezes when it gets very", "choices": ["cold", "loud, or café-like"], "answer": 0},
]
TASK = {
    "task": "orchard",
    "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(QUESTIONS)),
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "question",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}


@pytest.mark.parametrize(
    "name", [None, pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.hub)]
)
def test_local_completions_agrees_with_transformers(name, folder):
    from lm_eval.tasks import TaskManager

    llm = LLM(name or folder)
    with serving(llm) as server:
        results = lm_eval.simple_evaluate(
            model="local-completions",
            model_args={"model": "base", "base_url": f"{server.url}/v1/completions"},
            tasks=[dict(TASK)],
            task_manager=TaskManager(include_defaults=False),
            batch_size=4,
            bootstrap_iters=0,
        )

    peer = transformers.AutoModelForCausalLM.from_pretrained(llm.model.folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llm.model.folder)

    @torch.no_grad()
    def score(question, choice):
        start, ids = len(tokenizer.encode(question)), torch.tensor(tokenizer.encode(f"{question} {choice}"))
        rows = peer(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
        return rows.gather(1, ids[start:, None]).sum().item(), bool((rows.argmax(-1) == ids[start:]).all())

    right = 0
    for sample, row in zip(results["samples"]["orchard"], QUESTIONS, strict=True):
        expected = [score(row["question"], choice) for choice in row["choices"]]
        assert sample["filtered_resps"] == [
            (pytest.approx(value, abs=1e-2), greedy) for value, greedy in expected
        ]
        right += expected.index(max(expected)) == row["answer"]
    assert results["results"]["orchard"]["acc,none"] == right / len(QUESTIONS)
