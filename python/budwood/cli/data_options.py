"""The options with which `finetune` and `eval` read rows, each named as in `FinetuneConfig`."""

from click import option

from budwood.cli import options
from budwood.cli.declaring import OptionGroup, choice, repeated, switch

rows = OptionGroup(
    "rows",
    "How a file's rows become sequences",
    options.format,
    choice("--sample-by", ["line", "paragraph"], default="line", help="What makes one row of plain text."),
    option("--text-column", help="The column of plain text."),
    option("--prompt-column", help="The column of prompts."),
    option("--completion-column", help="The column of completions."),
    option("--messages-column", help="The column of conversations."),
    option("--system-column", help="The column of system prompts."),
    option("--chosen-column", help="The column of preferred replies."),
    option("--rejected-column", help="The column of rejected replies."),
    option("--label-column", help="The column of labels, or of pairs' scores."),
    option(
        "--max-length",
        type=int,
        help="Most tokens of a row.  [default: 2048, or the model's context if less]",
    ),
    switch("--chat-template", help="Use the model's chat template, if it has one."),
)

objective = OptionGroup(
    "objective",
    "What is optimised, or measured",
    choice(
        "--objective",
        ["sft", "dpo", "grpo", "distill", "classify", "embed"],
        default="sft",
        help="Learn from replies, preferences, rewards, a teacher, labels or pairs of texts.",
    ),
    option(
        "--beta",
        type=float,
        help="dpo: how near to stay to the reference (0.1). grpo: the weight of the KL term (0). "
        "distill: 0 is forward KL, and 1 reverse KL (1).",
    ),
    choice("--loss-type", ["sigmoid", "ipo"], default="sigmoid", help="dpo: the loss of a pair."),
    option("--sft-weight", default=0.0, help="dpo: the weight of a supervised loss on `chosen`."),
    option(
        "--reference", help="dpo: another reference, a model or an adapter.  [default: the starting model]"
    ),
    repeated(
        "--reward",
        help="grpo: FILE.py:FUNCTION, exact_match, final_number, regex:PATTERN, json_schema:FILE or "
        "tool_call. Several are added up.",
    ),
    repeated(
        "--reward-weights", type=float, help="grpo: a reward's weight; give it once for each.  [default: 1]"
    ),
    option("--teacher", help="distill: a model with the same tokenizer."),
    choice(
        "--teacher-weights",
        options.WEIGHTS,
        default="auto",
        help="distill: quantise the teacher as it is read.",
    ),
    switch("--on-policy", help="distill: on the student's own samples, or on the rows' replies."),
    option("--temperature", default=1.0, help="grpo and distill: of the samples, and in the loss."),
)
