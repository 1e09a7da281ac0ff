"""What `generate` and `chat` share: their options, and printing an answer as it comes."""

import io
import shutil
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from click import option

from budwood.cli.options import Generation
from budwood.terminal import WordWrapper, printable
from budwood.wording import counted

if TYPE_CHECKING:
    from budwood.generation import LLM, Completion, Update

seed = option("--seed", type=int, help="Fixes the sampled tokens.")


def load(model: str, adapter: str | None, generation: Generation) -> "LLM":
    """Load the model, and the adapter under its own path as its name."""
    from budwood.generation import LLM

    return LLM(model, adapters={adapter: adapter} if adapter else None, **generation.settings())


def print_answer(updates: Iterable["Update"], said: list[str], wrap: bool = False) -> "Completion":
    """Print each piece at once. `said` gets its content, and survives Ctrl-C. A pipe gets exact UTF-8."""
    terminal = sys.stdout.isatty()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if terminal else "utf-8", errors="backslashreplace")
    wrapper = WordWrapper(shutil.get_terminal_size().columns) if wrap and terminal else None
    try:
        for update in updates:
            said.append(update.content or "")
            text = printable(update.text, multiline=True) if terminal else update.text
            print(wrapper.push(text) if wrapper else text, end="", flush=True)
    finally:
        print(wrapper.finish() if wrapper else "", flush=True)
    assert update.completion
    return update.completion


def speed_report(result: "Completion") -> str:
    """One line on how long the prompt and the answer took."""
    prompt, new = len(result.prompt_token_ids), len(result.token_ids)
    cached = f" ({result.cached_tokens} cached)" if result.cached_tokens else ""
    parts = [f"prompt: {prompt} tokens{cached} in {result.first_token_seconds:.2f} s"]
    if result.speculation.proposed:
        parts.append(f"draft tokens: {result.speculation.accepted} of {result.speculation.proposed} accepted")
    # The first token comes with the prompt, so the rate is that of the others, if there are any.
    rate = (new - 1) / (result.seconds - result.first_token_seconds) if new > 1 else new / result.seconds
    cut = ", cut at the length limit" if result.finish_reason == "length" else ""
    return "; ".join([*parts, f"answer: {counted(new, 'token')}{cut}, {rate:.1f} tokens/s"])
