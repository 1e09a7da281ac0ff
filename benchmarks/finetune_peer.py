"""The training recipe on PyTorch and PEFT. finetune.py runs this in a process of its own.

It reads a JSON job from its argument and prints a JSON result. Rows are masked here independently of Budwood.
"""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

Row = tuple[list[int], list[int], str]  # the prompt, the completion with its end token, and its text
BATCH = 4
IGNORED = -100


def read_rows(path: Path, tokenizer: Any, count: int | None = None) -> list[Row]:
    rows = []
    for line in path.read_text(encoding="utf-8").splitlines()[:count]:
        row = json.loads(line)
        messages = [{"role": "user", "content": row["prompt"]}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompt, completion = tokenizer([text, row["completion"]], add_special_tokens=False).input_ids
        rows.append((prompt, [*completion, tokenizer.eos_token_id], row["completion"]))
    return rows


def padded_loss(model: Any, rows: list[Row]) -> Any:
    """The usual way: a padded batch, and logits for every position."""
    width = max(len(prompt) + len(completion) for prompt, completion, _ in rows)
    tokens, labels, mask = [], [], []
    for prompt, completion, _ in rows:
        padding = width - len(prompt) - len(completion)
        tokens.append(prompt + completion + [0] * padding)
        labels.append([IGNORED] * len(prompt) + completion + [IGNORED] * padding)
        mask.append([1] * (width - padding) + [0] * padding)
    inputs = {"input_ids": tokens, "labels": labels, "attention_mask": mask}
    return model(**{name: torch.tensor(value) for name, value in inputs.items()}, use_cache=False).loss


def packed_loss(model: Any, rows: list[Row]) -> Any:
    """The tuned way: no padding (positions mark the rows off), and logits only where there is a label."""
    tokens: list[int] = []
    positions: list[int] = []
    kept: list[int] = []
    for prompt, completion, _ in rows:
        inputs = prompt + completion[:-1]
        kept += range(len(tokens) + len(prompt) - 1, len(tokens) + len(inputs))
        positions += range(len(inputs))
        tokens += inputs
    logits = model(
        input_ids=torch.tensor([tokens]),
        position_ids=torch.tensor([positions]),
        logits_to_keep=torch.tensor(kept),
        use_cache=False,
    ).logits[0]
    return torch.nn.functional.cross_entropy(
        logits.float(), torch.tensor([token for row in rows for token in row[1]])
    )


def train(model: Any, rows: list[Row], job: dict[str, Any]) -> list[dict[str, float]]:
    loss_of = {"padded": padded_loss, "packed": packed_loss}[job["layout"]]
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-3, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / job["steps"])
    batches = [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]
    records = []
    for step in range(job["steps"]):
        batch, started = batches[step % len(batches)], time.perf_counter()
        loss = loss_of(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        tokens = sum(len(prompt) + len(completion) for prompt, completion, _ in batch)
        records.append({"loss": loss.item(), "tokens": tokens, "seconds": time.perf_counter() - started})
    return records


def validation_loss(model: Any, rows: list[Row]) -> float:
    batches = [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]
    total = sum(packed_loss(model, batch).item() * sum(len(row[1]) for row in batch) for batch in batches)
    return float(total / sum(len(row[1]) for row in rows))


def exact_match(model: Any, tokenizer: Any, rows: list[Row]) -> float:
    matched = 0
    for start in range(0, len(rows), 25):
        batch = rows[start : start + 25]
        inputs = tokenizer.pad(
            {"input_ids": [row[0] for row in batch]}, padding_side="left", return_tensors="pt"
        )
        most = max(len(row[1]) for row in batch) + 16
        outputs = model.generate(**inputs, max_new_tokens=most, do_sample=False)
        replies = tokenizer.batch_decode(outputs[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        matched += sum(reply.strip() == row[2].strip() for reply, row in zip(replies, batch, strict=True))
    return matched / len(rows)


def main() -> None:
    job = json.loads(sys.argv[1])
    data = Path(job["data"])
    torch.set_num_threads(job["threads"])
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    base = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=getattr(torch, job["dtype"]))
    settings = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model: Any = peft.get_peft_model(base, settings)
    model.save_pretrained(job["initial_adapter"], save_embedding_layers=False)

    result: dict[str, Any] = {
        "records": train(model.train(), read_rows(data / "train.jsonl", tokenizer), job)
    }
    result["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if job["score"]:
        model = model.merge_and_unload().eval()
        with torch.inference_mode():
            result["valid_loss"] = validation_loss(model, read_rows(data / "valid.jsonl", tokenizer))
            result["exact_match"] = exact_match(model, tokenizer, read_rows(data / "test.jsonl", tokenizer))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
