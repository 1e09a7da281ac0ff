import pytest

import budwood as bw

pytestmark = pytest.mark.hub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = (
    "A grower cuts a bud from a tree with good fruit, slips it under the bark of a hardy rootstock, "
    "and binds the wound until the two have grown together."
)


def test_a_real_model_answers_alike_alone_batched_streamed_and_speculating():
    llm = bw.LLM(MODEL, draft="lookup")
    plain = bw.BatchScheduler(llm.model, tokenizer=llm.tokenizer, prefix_cache=False, threads=1)
    questions = ["What is the capital of France?", f"Repeat this text exactly:\n{PASSAGE}"]
    prompts = [llm.encode_chat([{"role": "user", "content": question}]) for question in questions]
    config = bw.GenerateConfig(max_tokens=24, temperature=0.3, top_p=0.9, seed=0, logprobs=1)
    for prompt in prompts:
        plain.submit(prompt, config)
        while not plain.idle:
            plain.step()
    capital, repeated = results = llm.generate(prompts, config)
    assert results == plain.take_finished()
    assert "Paris" in capital.text
    assert repeated.speculation.accepted > 0
    assert "".join(update.text for update in llm.stream(prompts[1], config)) == repeated.text
