"""A model with its tokenizer, adapters and scheduler, ready for text."""

import dataclasses
import functools
import numbers
import os
import sys
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from budwood.checks import instance_or_default, refusal, whole_number
from budwood.errors import DownloadError, InvalidArgumentError, NotFoundError
from budwood.generation.batch_scheduler import BatchScheduler
from budwood.generation.config import GenerateConfig, Logits, Prompt, single_sample, with_settings
from budwood.generation.engine.input_processor import find_adapter
from budwood.generation.engine.limits import SchedulerLimits
from budwood.generation.engine.runner import AutoregressiveModel, BoundAdapter, check_kv
from budwood.generation.loop import EngineLoop
from budwood.generation.results import Completion, SchedulerStats, Update
from budwood.generation.speculation.drafters import SpeculativeConfig
from budwood.models import CausalLM, load_model_and_tokenizer, load_tokenizer
from budwood.models.loading.weights import WeightFormat
from budwood.models.tokenizer import Messages, Tokenizer
from budwood.tensors.threads import thread_limit

_Path: TypeAlias = str | os.PathLike[str]


class LLM:
    """A language model that continues text. Threads may share it, and their requests then share batches.

    The methods that generate take a `GenerateConfig`, or its fields as keywords, or both.

    Args:
        model: A Hugging Face model's name, or its folder.
        weights: How to hold the weights; "auto" keeps them as stored.
        adapters: PEFT folders to load, by the names that requests will use.
        draft: To speculate with: "lookup", or a smaller model with the same tokenizer (a name, a folder, an
            `LLM` or an `AutoregressiveModel`).
        limits: Bounds on work and memory. A call may hold more prompts than `max_queued`.
        kv, speculation, prefix_cache, threads: As for a `BatchScheduler`.

    Attributes:
        model: The `CausalLM`.
        tokenizer: Its `Tokenizer`.
    """

    def __init__(
        self,
        model: _Path,
        *,
        weights: WeightFormat = "auto",
        kv: Literal["f16", "f32"] = "f16",
        adapters: Mapping[str, _Path] | None = None,
        draft: "_Path | LLM | AutoregressiveModel | None" = None,
        speculation: SpeculativeConfig | None = None,
        prefix_cache: bool = True,
        threads: int | None = None,
        limits: SchedulerLimits | None = None,
    ) -> None:
        if not isinstance(adapters, Mapping | None):
            raise refusal("adapters", 'a mapping such as {"name": folder}', adapters)
        self._limits = instance_or_default("limits", limits, SchedulerLimits)
        check_kv(kv)
        self._threads = None if threads is None else whole_number("threads", threads, least=1)
        with thread_limit(self._threads):
            self.model, self.tokenizer = load_model_and_tokenizer(model, weights)
            draft_model = _load_draft(draft, weights, self.tokenizer)
        self._adapters: dict[str, BoundAdapter] = {}
        for name, path in (adapters or {}).items():
            self.load_adapter(name, path)
        self._new_scheduler = functools.partial(
            BatchScheduler,
            self.model,
            draft=draft_model,
            speculation=speculation,
            kv=kv,
            prefix_cache=prefix_cache,
            threads=threads,
            tokenizer=self.tokenizer,
            adapters=self._adapters,
        )
        self._loop = EngineLoop(self.scheduler(dataclasses.replace(self._limits, max_queued=sys.maxsize)))

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names of the loaded adapters."""
        return tuple(self._adapters)

    def load_adapter(self, name: str, path: _Path) -> None:
        """Load a PEFT adapter under a name, in place of any that had it. Requests may be running."""
        if not isinstance(name, str) or not name:
            raise refusal("an adapter's name", "a string that is not empty", name)
        with thread_limit(self._threads):
            self._adapters[name] = _bind_adapter(self.model, path)

    def unload_adapter(self, name: str) -> None:
        """Forget an adapter. Requests that were submitted with it keep it until they end."""
        find_adapter(self._adapters, name)
        self._adapters.pop(name, None)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        config: GenerateConfig | None = None,
        *,
        adapter: str | Sequence[str | None] | None = None,
        **settings: Any,
    ) -> list[Completion]:
        """Continue each prompt, with no chat template. The results are in order, `n` for each prompt.

        A prompt is a string, which gets the tokenizer's special tokens, or a list of ids, which gets none.
        `adapter` is one name, or one for each prompt.
        """
        prompts = _prompt_list(prompts)
        adapters: list[Any] = [*adapter] if isinstance(adapter, list | tuple) else [adapter] * len(prompts)
        if len(adapters) != len(prompts):
            raise InvalidArgumentError(
                f"there are {len(prompts)} prompts but {len(adapters)} adapters; give one name, or one "
                "(or None) for each prompt"
            )
        config = with_settings(config, settings)
        return self._loop.submit(zip(prompts, adapters, strict=True), config, stream=False).result()

    def chat(
        self,
        messages: Messages,
        config: GenerateConfig | None = None,
        *,
        adapter: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Completion:
        """The assistant's next turn after messages such as {"role": "user", "content": "Hello"}."""
        config = single_sample(config, settings, "use generate([llm.encode_chat(messages)], n=...)")
        return self.generate([self.encode_chat(messages, chat_template_kwargs)], config, adapter=adapter)[0]

    def stream(
        self,
        prompt: Prompt | Messages,
        config: GenerateConfig | None = None,
        *,
        adapter: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Generator[Update, None, None]:
        """Continue one prompt, or answer a list of messages, piece by piece.

        Closing the generator, or dropping it, stops the work.
        """
        is_chat = isinstance(prompt, list | tuple) and any(isinstance(part, Mapping) for part in prompt[:1])
        if chat_template_kwargs and not is_chat:
            raise InvalidArgumentError("chat_template_kwargs needs a list of messages, not a plain prompt")
        given: Any = prompt
        tokens = self.encode_chat(given, chat_template_kwargs) if is_chat else given
        return self._loop.submit([(tokens, adapter)], with_settings(config, settings), stream=True).updates()

    def logits(self, token_ids: Prompt, adapter: str | None = None) -> Logits:
        """The f32 logits [tokens, vocabulary] that follow each token."""
        (result,) = self.generate([token_ids], adapter=adapter, max_tokens=0, prompt_logits=True)
        assert result.prompt_scores and result.prompt_scores.logits is not None
        return result.prompt_scores.logits

    def encode_chat(
        self, messages: Messages, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The prompt that `chat` would continue."""
        variables = {} if chat_template_kwargs is None else chat_template_kwargs
        if not isinstance(variables, Mapping) or not all(
            isinstance(name, str) and name not in ("messages", "self") for name in variables
        ):
            raise refusal("chat_template_kwargs", "a mapping of the template's own variables", variables)
        return self.tokenizer.encode_chat(messages, **variables)

    def scheduler(self, limits: SchedulerLimits | None = None) -> BatchScheduler:
        """A scheduler for you to step, with its own KV cache. It shares the weights and the adapters."""
        return self._new_scheduler(limits or self._limits)

    def stats(self) -> SchedulerStats:
        """The counters of the scheduler behind `generate`, `chat`, `stream` and `logits`."""
        return self._loop.scheduler.stats()

    def clear_cache(self) -> None:
        """Forget all cached prefixes and return their memory."""
        self._loop.scheduler.clear_cache()


def _prompt_list(prompts: Any) -> list[Any]:
    """A bare string, or a bare list of ids, is one prompt."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    if listed and isinstance(listed[0], Mapping):
        raise InvalidArgumentError("generate takes strings or lists of token ids; give messages to chat")
    return [listed] if listed and isinstance(listed[0], numbers.Number) else listed


def _load_draft(
    draft: "_Path | LLM | AutoregressiveModel | None", weights: WeightFormat, tokenizer: Tokenizer
) -> AutoregressiveModel | Literal["lookup"] | None:
    if draft == "lookup":
        return "lookup"
    if isinstance(draft, LLM):
        model, theirs = draft.model, draft.tokenizer
    elif isinstance(draft, CausalLM):
        model, theirs = draft, load_tokenizer(draft.folder)
    elif isinstance(draft, str | os.PathLike):
        try:
            model, theirs = load_model_and_tokenizer(draft, weights)
        except (DownloadError, NotFoundError) as error:
            raise type(error)(f'the draft is neither "lookup" nor a model that loads: {error}') from error
    else:
        return draft
    if theirs.fingerprint != tokenizer.fingerprint:
        raise InvalidArgumentError(
            f"the draft has another tokenizer than the model ({theirs.vocab_size} tokens and "
            f'{tokenizer.vocab_size}, not all alike); choose a draft of the same family, or "lookup"'
        )
    return model


def _bind_adapter(model: CausalLM, path: _Path) -> BoundAdapter:
    from budwood.models.adapters import adapter_digest, build_adapter, load_for_model

    adapter = load_for_model(path, base=model.folder)
    return BoundAdapter(build_adapter(model, adapter), adapter_digest(adapter))
