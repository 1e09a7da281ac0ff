"""A model with its tokenizer, adapters and scheduler, ready for text."""

import dataclasses
import functools
import math
import numbers
import os
import sys
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Literal, cast, overload

from budwood.chat.prompt_format import PromptFormat
from budwood.chat.replies.formats import find_format
from budwood.chat.requests import CHAT_OPTIONS, ChatOptions
from budwood.checks import instance_or_default, refusal, whole_number
from budwood.errors import DownloadError, InvalidArgumentError, NotFoundError
from budwood.generation.batch_scheduler import BatchScheduler
from budwood.generation.config import ChatPrompt, GenerateConfig, Logits, Prompt, single_sample, with_settings
from budwood.generation.engine.input_processor import find_adapter
from budwood.generation.engine.limits import SchedulerLimits
from budwood.generation.engine.runner import AutoregressiveModel, BoundAdapter, KVFormat, check_kv
from budwood.generation.loop import EngineLoop
from budwood.generation.results import Completion, SchedulerStats, Update
from budwood.generation.speculation.drafters import SpeculativeConfig
from budwood.io.hub import find_model_and_adapter
from budwood.io.paths import StrPath
from budwood.models import CausalLM, load_model_and_tokenizer, load_tokenizer
from budwood.models.loading.weights import WeightFormat
from budwood.models.screening import screen_head
from budwood.models.tokenizer import Messages, Tokenizer
from budwood.nn.parameter import Compute
from budwood.tensors.threads import thread_limit


class LLM:
    """A language model that continues text. Threads may share it, and their requests then share batches.

    The methods that generate take a `GenerateConfig`, or its fields as keywords, or both.

    Args:
        model: A Hugging Face model's name, or its folder. An adapter's runs on the base that it names.
        weights: How to hold the weights; "auto" keeps them as stored.
        compute: "fast" lets quantised weights meet 8-bit activations, which costs a little accuracy. Under
            int4 it also only estimates the logits of unlikely tokens.
        adapters: PEFT folders to load, by the names that requests will use.
        draft: To speculate with: "lookup", or a smaller model with the same tokenizer (a name, a folder, an
            `LLM` or an `AutoregressiveModel`).
        system, prompt_template, chat_template_kwargs: In place of those that the model or an adapter was
            tuned with. An empty text removes one.
        reply_format: How the model writes tool calls, as in `parse_reply`; by default as its files tell.
        limits: Bounds on work and memory. A call may hold more prompts than `max_queued`.
        kv, speculation, prefix_cache, threads: As for a `BatchScheduler`.

    Attributes:
        model: The `CausalLM`.
        tokenizer: Its `Tokenizer`.
        default_adapter: The adapter that `model` named, which serves the requests that name none.
    """

    def __init__(
        self,
        model: StrPath,
        *,
        weights: WeightFormat = "auto",
        compute: Compute = "precise",
        kv: KVFormat = "f16",
        adapters: Mapping[str, StrPath] | None = None,
        draft: "StrPath | LLM | AutoregressiveModel | None" = None,
        speculation: SpeculativeConfig | None = None,
        prefix_cache: bool = True,
        threads: int | None = None,
        limits: SchedulerLimits | None = None,
        system: str | None = None,
        prompt_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reply_format: str | None = None,
    ) -> None:
        if not isinstance(adapters, Mapping | None):
            raise refusal("adapters", 'a mapping such as {"name": folder}', adapters)
        self._limits = instance_or_default("limits", limits, SchedulerLimits)
        check_kv(kv)
        self._threads = None if threads is None else whole_number("threads", threads, least=1)
        self._prompting = system, prompt_template, chat_template_kwargs
        PromptFormat().updated(*self._prompting)
        self._reply_format = None if reply_format is None else find_format(reply_format, "reply_format").name
        base, self.default_adapter = find_model_and_adapter(model)
        self._adapters: dict[str | None, BoundAdapter] = {}
        with thread_limit(self._threads):
            self.model, self._base_tokenizer = load_model_and_tokenizer(
                base, weights, compute=compute, for_chat=True
            )
            screen_head(self.model)
            draft_model = _load_draft(draft, weights, compute, self._base_tokenizer)
        if self.default_adapter:
            self._adapters[None] = self._bind(self.default_adapter)
        self.tokenizer = (
            self._adapters[None].tokenizer if self._adapters else self._prompted(self._base_tokenizer)
        )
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
        return tuple(filter(None, list(self._adapters)))

    @property
    def max_sequence_length(self) -> int:
        """The most tokens, prompt included, that the model, the limits and the KV cache all allow."""
        return self._loop.scheduler.max_sequence_length or self.model.context_length

    def load_adapter(self, name: str, path: StrPath) -> None:
        """Load a PEFT adapter under a name, in place of any that had it. Requests may be running."""
        if not isinstance(name, str) or not name:
            raise refusal("an adapter's name", "a string that is not empty", name)
        self._adapters[name] = self._bind(path)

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

    @overload
    def chat(
        self, messages: Messages, config: GenerateConfig | None = None, **options: Any
    ) -> Completion: ...
    @overload
    def chat(
        self, messages: Sequence[Messages], config: GenerateConfig | None = None, **options: Any
    ) -> list[Completion]: ...
    def chat(
        self,
        messages: Any,
        config: GenerateConfig | None = None,
        *,
        adapter: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Completion | list[Completion]:
        """The assistant's next turn after messages such as {"role": "user", "content": "Hello"}.

        A list of conversations is answered together, and gives a list. Besides the fields of a
        `GenerateConfig`, it takes `tools`, `tool_choice`, `parallel_tool_calls`, `reasoning_effort` and
        `thinking_token_budget`, with the meanings that they have in the OpenAI API and in vLLM.
        """
        options = _take_chat_options(settings, chat_template_kwargs)
        config = single_sample(config, settings, "use generate([llm.encode_chat(messages)], n=...)")
        many = isinstance(messages, list | tuple) and any(isinstance(m, list | tuple) for m in messages[:1])
        prompts = [self._chat_prompt(each, options, adapter) for each in (messages if many else [messages])]
        results = self._loop.submit([(prompt, adapter) for prompt in prompts], config, stream=False).result()
        return results if many else results[0]

    def score(
        self, prompt: Prompt | Messages, continuations: Iterable[Prompt], *, adapter: str | None = None
    ) -> list[float]:
        """Each continuation's summed log-probability after a prompt or messages, which are computed once."""
        if isinstance(continuations, str):
            raise refusal("continuations", "a list of strings, or of lists of token ids", continuations)
        tokenizer, given = self.tokenizer_for(adapter), cast("Any", prompt)
        before = (
            tokenizer.render_chat(given) if _is_chat(prompt) else prompt if isinstance(prompt, str) else " "
        )
        limit = self.model.context_length
        ids = [
            tokenizer.encode_after(before, c, limit=limit) if isinstance(c, str) else c for c in continuations
        ]
        if not ids:
            return []
        tokens = tokenizer.encode_prompt(before, limit=limit) if _is_chat(prompt) else given
        config = GenerateConfig(logprobs=0, ignore_eos=True, temperature=0, stop=())
        request = self._loop.scheduler.inputs.make_request(tokens, config, adapter, False, ids)
        return [
            math.fsum(result.logprobs or ()) for result in self._loop.add([request], stream=False).result()
        ]

    def stream(
        self,
        prompt: Prompt | Messages,
        config: GenerateConfig | None = None,
        *,
        adapter: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Generator[Update, None, None]:
        """Continue one prompt, or answer a list of messages as `chat` does, piece by piece.

        Closing the generator, or dropping it, stops the work.
        """
        given: Any = prompt
        if _is_chat(prompt):
            given = self._chat_prompt(given, _take_chat_options(settings, chat_template_kwargs), adapter)
        elif needless := {"chat_template_kwargs"} if chat_template_kwargs else settings.keys() & CHAT_OPTIONS:
            raise InvalidArgumentError(f"{min(needless)} needs a list of messages, not a plain prompt")
        return self._loop.submit([(given, adapter)], with_settings(config, settings), stream=True).updates()

    def logits(self, token_ids: Prompt, adapter: str | None = None) -> Logits:
        """The f32 logits [tokens, vocabulary] that follow each token."""
        (result,) = self.generate([token_ids], adapter=adapter, max_tokens=0, prompt_logits=True)
        assert result.prompt_scores and result.prompt_scores.logits is not None
        return result.prompt_scores.logits

    def encode_chat(
        self,
        messages: Messages,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        adapter: str | None = None,
        **options: Any,
    ) -> list[int]:
        """The prompt that `chat` would continue. `options` are those for tools and reasoning."""
        chosen = _take_chat_options(options, chat_template_kwargs)
        if options:
            raise InvalidArgumentError(f"encode_chat takes {', '.join(CHAT_OPTIONS)}, and not {min(options)}")
        tokenizer = self.tokenizer_for(adapter)
        return tokenizer.encode_prompt(chosen.render(tokenizer.templates, messages)[0])

    def tokenizer_for(self, adapter: str | None) -> Tokenizer:
        """The tokenizer and the prompt format that requests for an adapter use."""
        return self.tokenizer if adapter is None else find_adapter(self._adapters, adapter).tokenizer

    def scheduler(self, limits: SchedulerLimits | None = None) -> BatchScheduler:
        """A scheduler for you to step, with its own KV cache. It shares the weights and the adapters."""
        return self._new_scheduler(limits or self._limits)

    def stats(self) -> SchedulerStats:
        """The counters of the scheduler behind `generate`, `chat`, `stream` and `logits`."""
        return self._loop.scheduler.stats()

    def clear_cache(self) -> None:
        """Forget all cached prefixes and return their memory."""
        self._loop.scheduler.clear_cache()

    def _chat_prompt(self, messages: Messages, options: ChatOptions, adapter: str | None) -> ChatPrompt:
        tokenizer = self.tokenizer_for(adapter)
        text, plan = options.render(tokenizer.templates, messages)
        return ChatPrompt(tokenizer.encode_prompt(text, limit=self.model.context_length), plan)

    def _bind(self, path: StrPath) -> BoundAdapter:
        from budwood.models.adapters import adapter_digest, adapter_tokenizer, bind_adapter, load_for_model

        with thread_limit(self._threads):
            adapter = load_for_model(path, base=self.model.folder)
            model, core = bind_adapter(self.model, adapter)
        tokenizer = self._prompted(adapter_tokenizer(adapter, self._base_tokenizer))
        return BoundAdapter(core, adapter_digest(adapter), model, tokenizer)

    def _prompted(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer.with_templates(
            format=tokenizer.templates.format.updated(*self._prompting), reply_format=self._reply_format
        )


def _take_chat_options(settings: dict[str, Any], chat_template_kwargs: Any) -> ChatOptions:
    """Remove from a call's keywords those that are no settings of generation."""
    variables = {} if chat_template_kwargs is None else chat_template_kwargs
    if not isinstance(variables, Mapping) or not all(
        isinstance(name, str) and name not in ("messages", "self") for name in variables
    ):
        raise refusal("chat_template_kwargs", "a mapping of the template's own variables", variables)
    given = {name: value for name in CHAT_OPTIONS if (value := settings.pop(name, None)) is not None}
    return ChatOptions(**given, variables=variables)


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(part, Mapping) for part in prompt[:1])


def _prompt_list(prompts: Any) -> list[Any]:
    """A bare string, or a bare list of ids, is one prompt."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    if listed and isinstance(listed[0], Mapping):
        raise InvalidArgumentError("generate takes strings or lists of token ids; give messages to chat")
    return [listed] if listed and isinstance(listed[0], numbers.Number) else listed


def _load_draft(
    draft: "StrPath | LLM | AutoregressiveModel | None",
    weights: WeightFormat,
    compute: Compute,
    tokenizer: Tokenizer,
) -> AutoregressiveModel | Literal["lookup"] | None:
    if draft == "lookup":
        return "lookup"
    if isinstance(draft, LLM):
        model, theirs = draft.model, draft.tokenizer
    elif isinstance(draft, CausalLM):
        model, theirs = draft, load_tokenizer(draft.folder)
    elif isinstance(draft, str | os.PathLike):
        try:
            model, theirs = load_model_and_tokenizer(draft, weights, compute=compute)
        except (DownloadError, NotFoundError) as error:
            raise type(error)(f'the draft is neither "lookup" nor a model that loads: {error}') from error
        screen_head(model)
    else:
        return draft
    if theirs.fingerprint != tokenizer.fingerprint:
        raise InvalidArgumentError(
            f"the draft has another tokenizer than the model ({theirs.vocab_size} tokens and "
            f'{tokenizer.vocab_size}, not all alike); choose a draft of the same family, or "lookup"'
        )
    return model
