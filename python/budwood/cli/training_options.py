"""The groups of `finetune`'s options. Each field is named as in `FinetuneConfig`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from typer import Option


@dataclass(frozen=True)
class Steps:
    """How long and how fast it trains."""

    lr: Annotated[
        float | None,
        Option(help="Peak learning rate.  [default: the objective's; sft's is 5e-4, or 5e-5 with --full]"),
    ] = None
    batch_size: Annotated[
        int | None, Option(help="Rows in a batch, over all ranks.  [default: the objective's; sft's is 4]")
    ] = None
    accumulate: Annotated[int, Option(help="Batches behind each update.")] = 1
    epochs: Annotated[
        float | None,
        Option(help="Passes over the data.  [default: for sft 1, or up to 10 to reach 100 steps]"),
    ] = None
    steps: Annotated[int | None, Option(help="Updates to make, in place of --epochs.")] = None
    max_minutes: Annotated[float | None, Option(help="Choose as many steps as fit this time.")] = None
    schedule: Annotated[
        Literal["linear", "cosine", "constant"], Option(help="How the rate falls after warm-up.")
    ] = "linear"
    warmup: Annotated[
        float | None,
        Option(
            help="Steps of warm-up; below 1, a fraction of the run.  [default: 0; 0.1 for classify --full]"
        ),
    ] = None
    weight_decay: Annotated[float, Option(help="AdamW's decay, on matrices only.")] = 0.0
    clip: Annotated[float, Option(help="The largest gradient norm; 0 for no clipping.")] = 1.0
    shuffle: Annotated[bool, Option(help="Shuffle the rows for each epoch.")] = True
    seed: Annotated[int, Option(help="Fixes the initial adapter, the order and dropout.")] = 0


@dataclass(frozen=True)
class Trained:
    """What is trained."""

    rank: Annotated[int | None, Option(help="LoRA's rank.  [default: 8]")] = None
    alpha: Annotated[float | None, Option(help="LoRA's alpha.  [default: twice the rank]")] = None
    dropout: Annotated[float, Option(help="Dropout on LoRA's input.")] = 0.0
    target_modules: Annotated[
        list[str] | None,
        Option(help="Layers to adapt, such as q_proj,v_proj.  [default: every linear layer but the head]"),
    ] = None
    layers: Annotated[
        str | None, Option(help="Blocks to adapt, from 0, such as 0-3,8 or 20-.  [default: all]")
    ] = None
    rslora: Annotated[bool, Option("--rslora", "--use-rslora", help="Scale by alpha / sqrt(rank).")] = False
    dora: Annotated[bool, Option("--dora", "--use-dora", help="Learn each output's magnitude too.")] = False
    adapter: Annotated[str | None, Option(help="A PEFT adapter to train further.")] = None
    full: Annotated[bool, Option("--full", help="Train every weight, and save a whole model.")] = False


@dataclass(frozen=True)
class Samples:
    """How grpo and distill draw samples."""

    num_generations: Annotated[int, Option(help="grpo: samples for each prompt.")] = 8
    max_tokens: Annotated[int, Option(help="grpo and distill: most tokens of a sample.")] = 256
    kv: Annotated[
        Literal["f16", "f32"],
        Option(help="grpo and distill: the sampler's cache; f32 matches training."),
    ] = "f32"


@dataclass(frozen=True)
class Saving:
    """Validation, checkpoints and resuming."""

    eval_every: Annotated[int, Option(help="Steps between validations; 0 for only at the end.")] = 100
    eval_rows: Annotated[int, Option(help="Most validation rows to use; 0 for all.")] = 500
    keep_best: Annotated[bool, Option(help="Keep the result of least validation loss in best/.")] = True
    save_every: Annotated[int, Option(help="Steps between checkpoints; 0 for only on stopping.")] = 50
    stop_after: Annotated[int | None, Option(help="Save and stop at this step, to resume later.")] = None
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint in --out.")] = False
    allow_changes: Annotated[
        bool, Option("--allow-changes", help="Resume even with other data or settings.")
    ] = False
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier run in --out.")] = False
    plot: Annotated[
        bool | None,
        Option(help="Draw loss.png.  [default: if the plot extra is installed]", show_default=False),
    ] = None


@dataclass(frozen=True)
class Resources:
    """Memory and threads, which never change the result."""

    checkpointing: Annotated[
        bool, Option("--checkpointing", help="Compute activations twice, to hold far fewer.")
    ] = False
    workers: Annotated[int, Option(help="Threads that read and tokenise rows ahead.")] = 1
