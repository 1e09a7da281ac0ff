"""The options with which `finetune` and `eval` read rows."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from typer import Option

from budwood.cli.options import Format


@dataclass(frozen=True)
class Rows:
    """How a file's rows become sequences."""

    format: Format = "auto"
    sample_by: Annotated[Literal["line", "paragraph"], Option(help="What makes one row of plain text.")] = (
        "line"
    )
    text_column: Annotated[str | None, Option(help="The column of plain text.")] = None
    prompt_column: Annotated[str | None, Option(help="The column of prompts.")] = None
    completion_column: Annotated[str | None, Option(help="The column of completions.")] = None
    messages_column: Annotated[str | None, Option(help="The column of conversations.")] = None
    system_column: Annotated[str | None, Option(help="The column of system prompts.")] = None
    chosen_column: Annotated[str | None, Option(help="The column of preferred replies.")] = None
    rejected_column: Annotated[str | None, Option(help="The column of rejected replies.")] = None
    label_column: Annotated[str | None, Option(help="The column of labels, or of pairs' scores.")] = None
    max_length: Annotated[
        int | None, Option(help="Most tokens of a row.  [default: 2048, or the model's context if less]")
    ] = None
    chat_template: Annotated[bool, Option(help="Use the model's chat template, if it has one.")] = True


@dataclass(frozen=True)
class Objective:
    """What is optimised, or measured."""

    objective: Annotated[
        Literal["sft", "dpo", "grpo", "distill", "classify", "embed"],
        Option(help="Learn from replies, preferences, rewards, a teacher, labels or pairs of texts."),
    ] = "sft"
    beta: Annotated[
        float | None,
        Option(
            help="dpo: how near to stay to the reference (0.1). grpo: the weight of the KL term (0). "
            "distill: 0 is forward KL, and 1 reverse KL (1)."
        ),
    ] = None
    loss_type: Annotated[Literal["sigmoid", "ipo"], Option(help="dpo: the loss of a pair.")] = "sigmoid"
    sft_weight: Annotated[float, Option(help="dpo: the weight of a supervised loss on `chosen`.")] = 0.0
    reference: Annotated[
        str | None,
        Option(help="dpo: another reference, a model or an adapter.  [default: the starting model]"),
    ] = None
    reward: Annotated[
        list[str] | None,
        Option(
            help="grpo: FILE.py:FUNCTION, exact_match, final_number, regex:PATTERN, json_schema:FILE or "
            "tool_call. Several are added up."
        ),
    ] = None
    reward_weights: Annotated[
        list[float] | None, Option(help="grpo: a reward's weight; give it once for each.  [default: 1]")
    ] = None
    teacher: Annotated[str | None, Option(help="distill: a model with the same tokenizer.")] = None
    teacher_weights: Annotated[
        Literal["auto", "f32", "int8", "int4"], Option(help="distill: quantise the teacher as it is read.")
    ] = "auto"
    on_policy: Annotated[
        bool, Option(help="distill: on the student's own samples, or on the rows' replies.")
    ] = True
    temperature: Annotated[float, Option(help="grpo and distill: of the samples, and in the loss.")] = 1.0

    def settings(self) -> dict[str, Any]:
        """The repeatable options, as `FinetuneConfig` takes them."""
        return {"reward": self.reward or None, "reward_weights": self.reward_weights or None}
