"""Texts and pairs as a model reads them: after its prompt, and cut to its length."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from budwood.checks import refusal, whole_number
from budwood.errors import InvalidArgumentError
from budwood.models import Tokenizer
from budwood.models.loading.sentence_files import TextSettings
from budwood.models.pooling import TextTokens
from budwood.models.tokenizer_files import read_settings

Text: TypeAlias = str | tuple[str, str]

_ROLE_PROMPTS = {"query": ("query",), "document": ("document", "passage", "corpus")}


class TextTokenizer:
    """A tokenizer with a model's limit and prompts. Several threads may use it at once.

    Attributes:
        max_length: The most tokens of a text or a pair, special ones included.
    """

    def __init__(
        self, tokenizer: Tokenizer, settings: TextSettings, context: int, max_length: int | None = None
    ) -> None:
        """`max_length` takes the place of the model's own limit, within its `context`."""
        own = read_settings(tokenizer.folder)
        stated = own.get("model_max_length")
        stated = stated if type(stated) is int and stated > 0 else context
        self.tokenizer = tokenizer
        self.settings = settings
        self.max_length = min(settings.max_length or stated, context)
        if max_length is not None:
            least = len(tokenizer.encode_within([("", "")], context)[0][0]) + 2
            self.max_length = whole_number("max_length", max_length, least, context)
        self._keeps_end = own.get("truncation_side") == "left"
        names = own.get("model_input_names")
        self._has_types = not isinstance(names, list) or "token_type_ids" in names

    def prompt(self, prompt: str | None = None, name: str | None = None) -> str:
        """The text that goes before each input: this one, the model's of that name, or its default."""
        if prompt is not None:
            if name is not None:
                raise InvalidArgumentError("give prompt or prompt_name, not both")
            if not isinstance(prompt, str):
                raise refusal("prompt", "text", prompt)
            return prompt
        if name is None:
            return self.settings.default_prompt
        if not isinstance(name, str) or name not in self.settings.prompts:
            known = ", ".join(self.settings.prompts) or "none"
            raise InvalidArgumentError(f"the model has no prompt called {name!r:.80}; it has {known}")
        return self.settings.prompts[name]

    def prompt_for(self, role: Literal["query", "document"]) -> str:
        """The model's prompt for one side of a search, or its default."""
        prompts = self.settings.prompts
        return self.prompt(name=next((name for name in _ROLE_PROMPTS[role] if prompts.get(name)), None))

    def __call__(self, texts: Sequence[Text], prompt: str = "") -> list[TextTokens]:
        """Each text's tokens. A tokenizer that adds none of its own leaves an empty text empty."""
        prepared = [self._prepared(text, prompt) for text in texts]
        unpooled = self._prompt_length(prompt) if prompt and not self.settings.pools_prompt else 0
        return [
            TextTokens(ids, types if self._has_types else None, cut, unpooled)
            for ids, types, cut in self.tokenizer.encode_within(prepared, self.max_length, self._keeps_end)
        ]

    def _prepared(self, text: Text, prompt: str) -> Text:
        if not isinstance(text, str):
            return self._cased(prompt + text[0]), self._cased(text[1])
        return self._cased(prompt + text)

    def _cased(self, text: str) -> str:
        return text.lower() if self.settings.lowercase else text

    def _prompt_length(self, prompt: str) -> int:
        ids = self.tokenizer.encode(self._cased(prompt))
        return len(ids) - bool(ids and ids[-1] in self.tokenizer.special_token_ids)
