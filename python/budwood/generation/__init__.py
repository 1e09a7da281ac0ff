"""Generating tokens and text.

`LLM` and `generate` submit requests to an `EngineLoop`, which steps a `BatchScheduler`. That is built from
`engine/` (one step), `speculation/` (draft tokens) and `sampling/` (from logits to tokens).
"""

from budwood.generation.batch_scheduler import BatchScheduler
from budwood.generation.config import GenerateConfig, LogitsProcessor, SamplingStrategy
from budwood.generation.engine.limits import SchedulerLimits
from budwood.generation.engine.runner import AutoregressiveModel
from budwood.generation.functions import generate, generate_speculative
from budwood.generation.llm import LLM
from budwood.generation.results import (
    Completion,
    PromptScores,
    RequestId,
    SchedulerStats,
    SpeculationStats,
    Update,
)
from budwood.generation.speculation.drafters import SpeculativeConfig

__all__ = [
    "LLM",
    "AutoregressiveModel",
    "BatchScheduler",
    "Completion",
    "GenerateConfig",
    "LogitsProcessor",
    "PromptScores",
    "RequestId",
    "SamplingStrategy",
    "SchedulerLimits",
    "SchedulerStats",
    "SpeculationStats",
    "SpeculativeConfig",
    "Update",
    "generate",
    "generate_speculative",
]
