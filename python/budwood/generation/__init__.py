"""Generating tokens and text: one scheduler, and the conveniences that are built on it."""

from budwood.generation.config import GenerateConfig, LogitsProcessor, SamplingStrategy
from budwood.generation.functions import generate, generate_speculative
from budwood.generation.limits import SchedulerLimits
from budwood.generation.llm import LLM
from budwood.generation.results import (
    Completion,
    PromptScores,
    RequestId,
    SchedulerStats,
    SpeculationStats,
    Update,
)
from budwood.generation.runner import AutoregressiveModel
from budwood.generation.scheduler import BatchScheduler
from budwood.generation.speculation import SpeculativeConfig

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
