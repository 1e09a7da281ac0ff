"""The groups of `finetune`'s options. Each option is named as in `FinetuneConfig`."""

from click import option

from budwood.cli.declaring import OptionGroup, choice, flag, repeated, switch

length = OptionGroup(
    "length",
    "How long and how fast it trains",
    option(
        "--lr",
        type=float,
        help="Peak learning rate.  [default: the objective's; sft's is 5e-4, or 5e-5 with --full]",
    ),
    option(
        "--batch-size",
        type=int,
        help="Rows in a batch, over all ranks.  [default: the objective's; sft's is 4]",
    ),
    option("--accumulate", default=1, help="Batches behind each update."),
    option(
        "--epochs",
        type=float,
        help="Passes over the data.  [default: for sft 1, or up to 10 to reach 100 steps]",
    ),
    option("--steps", type=int, help="Updates to make, in place of --epochs."),
    option("--max-minutes", type=float, help="Choose as many steps as fit this time."),
    choice(
        "--schedule",
        ["linear", "cosine", "constant"],
        default="linear",
        help="How the rate falls after warm-up.",
    ),
    option(
        "--warmup",
        type=float,
        help="Steps of warm-up; below 1, a fraction of the run.  [default: 0; 0.1 for classify --full]",
    ),
    option("--weight-decay", default=0.0, help="AdamW's decay, on matrices only."),
    option("--clip", default=1.0, help="The largest gradient norm; 0 for no clipping."),
    switch("--shuffle", help="Shuffle the rows for each epoch."),
    option("--seed", default=0, help="Fixes the initial adapter, the order and dropout."),
)

trained = OptionGroup(
    "trained",
    "What is trained",
    option("--rank", type=int, help="LoRA's rank.  [default: 8]"),
    option("--alpha", type=float, help="LoRA's alpha.  [default: twice the rank]"),
    option("--dropout", default=0.0, help="Dropout on LoRA's input."),
    repeated(
        "--target-modules",
        help="Layers to adapt, such as q_proj,v_proj.  [default: every linear layer but the head]",
    ),
    option("--layers", help="Blocks to adapt, from 0, such as 0-3,8 or 20-.  [default: all]"),
    flag("--rslora", "--use-rslora", help="Scale by alpha / sqrt(rank)."),
    flag("--dora", "--use-dora", help="Learn each output's magnitude too."),
    option("--adapter", help="A PEFT adapter to train further."),
    flag("--full", help="Train every weight, and save a whole model."),
)

samples = OptionGroup(
    "samples",
    "How grpo and distill draw samples",
    option("--num-generations", default=8, help="grpo: samples for each prompt."),
    option("--max-tokens", default=256, help="grpo and distill: most tokens of a sample."),
    choice(
        "--kv",
        ["f16", "f32"],
        default="f32",
        help="grpo and distill: the sampler's cache; f32 matches training.",
    ),
)

saving = OptionGroup(
    "saving",
    "Validation, checkpoints and resuming",
    option("--eval-every", default=100, help="Steps between validations; 0 for only at the end."),
    option("--eval-rows", default=500, help="Most validation rows to use; 0 for all."),
    switch("--keep-best", help="Keep the result of least validation loss in best/."),
    option("--save-every", default=50, help="Steps between checkpoints; 0 for only on stopping."),
    option("--stop-after", type=int, help="Save and stop at this step, to resume later."),
    flag("--resume", help="Go on from the checkpoint in --out."),
    flag("--allow-changes", help="Resume even with other data or settings."),
    flag("--overwrite", help="Replace an earlier run in --out."),
    switch("--plot", default=None, help="Draw loss.png.  [default: if the plot extra is installed]"),
)

resources = OptionGroup(
    "resources",
    "Memory and threads, which never change the result",
    flag("--checkpointing", help="Compute activations twice, to hold far fewer."),
    option("--workers", default=1, help="Threads that read and tokenise rows ahead."),
)
