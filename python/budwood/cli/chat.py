"""`budwood chat`."""

import contextlib
import importlib
import sys
from typing import TYPE_CHECKING

from budwood.cli import answering, options
from budwood.cli.declaring import subcommand
from budwood.errors import BudwoodError, UnsupportedError
from budwood.terminal import printable

if TYPE_CHECKING:
    from budwood.generation import LLM, GenerateConfig

_HELP = (
    "Ctrl-C stops an answer. End a line with \\ to go on. /system TEXT sets the system prompt.\n"
    "/reset starts over; /exit or Ctrl-D leaves."
)
_ANSWER_ROOM = 256  # tokens that the history leaves free, unless --max-tokens says otherwise


@subcommand("chat")
@options.model
@options.adapter
@answering.seed
@options.generation
def command(model: str, adapter: str | None, seed: int | None, generation: options.Generation) -> None:
    """Talk with a model. Ctrl-C stops the current answer; Ctrl-D leaves.

    Example: budwood chat --model HuggingFaceTB/SmolLM2-135M-Instruct
    """
    llm = answering.load(model, adapter, generation)
    if not llm.tokenizer_for(adapter).has_chat_template:
        raise UnsupportedError(
            f"{model} has no chat template; use an instruction-tuned model, or `budwood generate`"
        )
    config = generation.config(seed)
    llm.stream([0], config).close()  # a bad setting is refused now, not at every turn
    _converse(_Conversation(llm, config, adapter))


class _Conversation:
    def __init__(self, llm: "LLM", config: "GenerateConfig", adapter: str | None) -> None:
        self._llm = llm
        self._config = config
        self._adapter = adapter
        self.system = llm.tokenizer_for(adapter).templates.format.system
        self.turns: list[dict[str, str]] = []

    def answer(self, question: str) -> None:
        """Print the answer. The exchange is remembered as far as it got, if it began at all."""
        turns = [*self.turns, {"role": "user", "content": question}]
        context = self._llm.max_sequence_length
        room = min(self._config.max_tokens or _ANSWER_ROOM, context // 2)
        system = [{"role": "system", "content": self.system}] if self.system else []
        while len(turns) > 1 and self._length(system + turns) + room > context:
            del turns[:2]
        updates = self._llm.stream(system + turns, self._config, adapter=self._adapter)
        if forgotten := (len(self.turns) + 1 - len(turns)) // 2:
            _note(f"[the context is full: forgetting {forgotten} of {len(self.turns) // 2} exchanges]")
        said: list[str] = []
        try:
            with contextlib.closing(updates):
                _note(f"[{answering.speed_report(answering.print_answer(updates, said, wrap=True))}]")
        finally:
            if said:
                self.turns = [*turns, {"role": "assistant", "content": "".join(said)}]

    def _length(self, messages: list[dict[str, str]]) -> int:
        tokenizer = self._llm.tokenizer_for(self._adapter)
        return len(
            tokenizer.encode_prompt(tokenizer.render_chat(messages), limit=self._llm.max_sequence_length)
        )


def _converse(conversation: _Conversation) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and history
        _note(_HELP)
    while True:
        try:
            message = _read_message(interactive)
            if message in ("/exit", "/quit"):
                return
            if message == "/reset":
                conversation.turns.clear()
                _note("[starting over]")
            elif message.split()[:1] == ["/system"]:
                conversation.system = message.removeprefix("/system").strip() or conversation.system
                system = conversation.system
                _note(f"[system prompt: {system}]" if system else "[no system prompt is set]")
            elif message == "/help":
                _note(_HELP)
            elif message:
                conversation.answer(message)
        except EOFError:
            if interactive:
                print()
            return
        except KeyboardInterrupt:
            _note("[stopped; /exit or Ctrl-D leaves]")
        except BudwoodError as error:
            _note(f"error: {error}")


def _read_message(interactive: bool) -> str:
    try:
        lines = [input("\n>>> " if interactive else "")]
        while lines[-1].endswith("\\"):
            lines[-1] = lines[-1][:-1]
            lines.append(input("... " if interactive else ""))
    except KeyboardInterrupt:
        print()
        raise
    return "\n".join(lines).strip()


def _note(text: str) -> None:
    print(printable(text, multiline=True), file=sys.stderr)
