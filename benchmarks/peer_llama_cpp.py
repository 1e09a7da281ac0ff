"""llama.cpp, through llama-cpp-python's C bindings, on the same weights as Budwood.

It is timed with no sampling, as llama-bench times it. pip compiles the package for the machine at hand.
"""

import ctypes
import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as ll
import numpy as np
from numpy.typing import NDArray

from budwood.generation.timing import Workload
from budwood.io.checkpoint import open_checkpoint

_QUIET = ll.llama_log_callback(lambda level, text, user: None)


def write_gguf(folder: Path, target: Path) -> None:
    """A Llama checkpoint in f32, with no tokenizer: the benchmarks feed token ids."""
    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_tokenizer_model("none")
    for add, key in (
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
    ):
        add(config[key])
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    checkpoint = open_checkpoint(folder)
    for name in checkpoint.entries:
        weight = checkpoint.float32(name)
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, where we rotate halves
            order = np.arange(len(weight)).reshape(count, 2, -1).transpose(0, 2, 1).ravel()
            weight = weight[order]
        writer.add_tensor(names.get_name(name, (".weight",)), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """One model in one of llama.cpp's formats: F16, BF16, Q8_0 or Q4_0."""

    def __init__(self, f32_file: Path, kind: str, threads: int) -> None:
        ll.llama_log_set(_QUIET, None)
        ll.llama_backend_init()
        path = f32_file.with_name(f"{kind}.gguf")
        settings = ll.llama_model_quantize_default_params()
        settings.ftype = getattr(ll, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if ll.llama_model_quantize(bytes(f32_file), bytes(path), ctypes.byref(settings)) != 0:
            raise RuntimeError(f"llama.cpp could not make {kind}")
        self.model = ll.llama_model_load_from_file(bytes(path), ll.llama_model_default_params())
        self.vocab_size = ll.llama_vocab_n_tokens(ll.llama_model_get_vocab(self.model))
        self.bytes = ll.llama_model_size(self.model)
        self.threads = threads

    def close(self) -> None:
        ll.llama_model_free(self.model)

    @contextmanager
    def timer(self, workload: Workload) -> Iterator[Callable[[], float]]:
        """A function that runs the workload and returns tokens/s, at the best of llama.cpp's settings."""
        with ExitStack() as stack:
            runs = [
                self._prepare(stack.enter_context(self._context(workload, flash, unified)), workload)
                for flash, unified in itertools.product((0, 1), (False, True)[: workload.requests])
            ]
            yield max(runs, key=lambda run: max(run(), run()))

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        with self._context(Workload(1, len(tokens), 0), 0, False) as context:
            _decode(context, [(0, position, token, True) for position, token in enumerate(tokens)])
            return np.ctypeslib.as_array(ll.llama_get_logits(context), (len(tokens), self.vocab_size)).copy()

    @contextmanager
    def _context(self, workload: Workload, flash: int, unified: bool) -> Iterator[Any]:
        settings = ll.llama_context_default_params()
        settings.n_ctx = workload.requests * (workload.prompt_tokens + workload.new_tokens)
        settings.n_batch = max(512, workload.prompt_tokens)
        settings.n_seq_max, settings.kv_unified = workload.requests, unified
        settings.n_threads = settings.n_threads_batch = self.threads
        settings.flash_attn_type = flash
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
        for step in prefill if new else ():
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
