"""llama.cpp, through llama-cpp-python's C bindings, on the same weights as Budwood.

It is timed with no sampling, as llama-bench times it. pip compiles the package for the machine at hand.
"""

import ctypes
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import llama_cpp as ll
import numpy as np
from numpy.typing import NDArray

from budwood.generation.timing import Workload

_QUIET = ll.llama_log_callback(lambda level, text, user: None)


class LlamaCpp:
    """One model in one of llama.cpp's formats, such as F16 or Q4_0, with an importance matrix if given."""

    def __init__(self, source: Path, kind: str, threads: int, importance: ctypes.Array | None = None) -> None:
        ll.llama_log_set(_QUIET, None)
        ll.llama_backend_init()
        path = source.with_name(f"{kind}{'-imatrix' if importance else ''}.gguf")
        settings = ll.llama_model_quantize_default_params()
        settings.ftype = getattr(ll, f"LLAMA_FTYPE_MOSTLY_{kind}")
        settings.imatrix = importance
        if (
            not path.exists()
            and ll.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)) != 0
        ):
            raise RuntimeError(f"llama.cpp could not make {kind}")
        self.model = ll.llama_model_load_from_file(bytes(path), ll.llama_model_default_params())
        self.vocab_size = ll.llama_vocab_n_tokens(ll.llama_model_get_vocab(self.model))
        self.bytes = ll.llama_model_size(self.model)
        self.path, self.threads = path, threads

    def close(self) -> None:
        ll.llama_model_free(self.model)

    @contextmanager
    def timer(self, workload: Workload, kv: str = "F16") -> Iterator[Callable[[], float]]:
        """A function that runs the workload and returns tokens/s, at the best of llama.cpp's settings."""
        flashes = (0, 1) if kv == "F16" else (1,)  # quantised values need flash attention
        with ExitStack() as stack:
            runs = [
                self._prepare(stack.enter_context(self._context(workload, flash, unified, kv)), workload)
                for flash, unified in itertools.product(flashes, (False, True)[: workload.requests])
            ]
            yield max(runs, key=lambda run: run())

    def best_from_empty(self, workload: Workload, runs: int) -> float:
        """The best tokens/s of so many runs with each setting. Each starts anew, as a recurrence must."""
        rates = []
        for flash in (0, 1) * runs:
            with self._context(
                workload._replace(prompt_tokens=workload.prompt_tokens + 1), flash, False
            ) as context:
                _decode(context, [(0, 0, 100, True)])  # pages the weights in
                ll.llama_memory_clear(ll.llama_get_memory(context), True)
                rates.append(self._prepare(context, workload)())
        return max(rates)

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        with self._context(Workload(1, len(tokens), 0), 0, False) as context:
            _decode(context, [(0, position, token, True) for position, token in enumerate(tokens)])
            return np.ctypeslib.as_array(ll.llama_get_logits(context), (len(tokens), self.vocab_size)).copy()

    @contextmanager
    def _context(self, workload: Workload, flash: int, unified: bool, kv: str = "F16") -> Iterator[Any]:
        settings = ll.llama_context_default_params()
        settings.n_ctx = workload.requests * (workload.prompt_tokens + workload.new_tokens)
        settings.n_batch = max(512, workload.prompt_tokens)
        settings.n_seq_max, settings.kv_unified = workload.requests, unified
        settings.n_threads = settings.n_threads_batch = self.threads
        settings.flash_attn_type = flash
        settings.type_k = settings.type_v = getattr(ll, f"GGML_TYPE_{kv}")
        context = ll.llama_init_from_model(self.model, settings)
        try:
            yield context
        finally:
            ll.llama_free(context)

    def _prepare(self, context: Any, workload: Workload) -> Callable[[], float]:
        requests, length, new = workload
        prefill = [
            [(request, position, token, position == length - 1) for position, token in enumerate(prompt)]
            for request, prompt in enumerate(workload.prompts(self.vocab_size))
        ]
        decode = [[(request, length + i, 100 + i, True) for request in range(requests)] for i in range(new)]
        for step in prefill if new else [prefill[0][-8:]]:  # the short one only brings the weights in
            _decode(context, step)

        def run() -> float:
            for request in range(requests):
                ll.llama_memory_seq_rm(ll.llama_get_memory(context), request, length if new else 0, -1)
            return requests * (new or length) / sum(_decode(context, step) for step in decode or prefill)

        return run


def _decode(context: Any, cells: Sequence[tuple[int, int, int, bool]]) -> float:
    """One step over (request, position, token, wants logits); returns the seconds inside llama.cpp."""
    batch = ll.llama_batch_init(len(cells), 0, 1)
    batch.n_tokens = len(cells)
    for i, cell in enumerate(cells):
        batch.seq_id[i][0], batch.pos[i], batch.token[i], batch.logits[i] = cell
        batch.n_seq_id[i] = 1
    start = time.perf_counter()
    status = ll.llama_decode(context, batch)
    ll.llama_synchronize(context)
    seconds = time.perf_counter() - start
    ll.llama_batch_free(batch)
    if status != 0:
        raise RuntimeError(f"llama_decode returned {status}")
    return seconds
