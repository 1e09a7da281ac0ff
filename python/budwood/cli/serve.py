"""`budwood serve`."""

import gc
from types import SimpleNamespace

from click import IntRange, option

from budwood.cli import options, serving_options
from budwood.cli.declaring import OptionGroup, count, flag, path_option, repeated, subcommand

_serving = OptionGroup(
    "serving",
    "How requests are served",
    serving_options.max_running,
    count("--max-queued", default=1024, help="Most prompts that wait; one more gets status 429."),
    serving_options.reply_format,
    flag("--log-requests", help="Print a line for each request, without its text."),
    path_option("--adapter-dir", help="Let clients load adapters from inside this folder, and unload any."),
    repeated(
        "--cors-origin",
        "--cors-origins",
        "cors_origins",
        help="Let pages from this origin, or *, call; may be repeated.",
    ),
    make=SimpleNamespace,
)


@subcommand("serve")
@options.model
@repeated(
    "--adapter",
    metavar="[NAME=]PATH",
    help="A PEFT adapter, which requests choose as `model`; may be repeated.",
)
@repeated(
    "--encoder",
    metavar="[NAME=]MODEL",
    help="An embedding model or a reranker to serve too; may be repeated.",
)
@option("--name", help="What requests call the model.  [default: --model]")
@option("--host", default="127.0.0.1", help="The address to listen on.")
@option("--port", type=IntRange(0, 65535), default=8000, help="The port; 0 takes a free one.")
@option(
    "--api-key",
    envvar="BUDWOOD_API_KEY",
    show_envvar=True,
    help="Requests must present this as their bearer token.",
)
@_serving
@options.generation
def command(
    model: str,
    adapter: tuple[str, ...],
    encoder: tuple[str, ...],
    name: str | None,
    host: str,
    port: int,
    api_key: str | None,
    serving: SimpleNamespace,
    generation: options.Generation,
) -> None:
    """Serve a model and its adapters through OpenAI's and Anthropic's APIs. An encoder embeds or reranks.

    The options for choosing tokens and for an answer's form are defaults, which a request may override.

    Example: budwood serve --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter sql=adapters/sql
    """
    from budwood.encoding import Encoder
    from budwood.generation import LLM
    from budwood.models.pretrained import pooled_task
    from budwood.server.http.listener import bind, serve_on
    from budwood.server.http.settings import HttpSettings

    http = HttpSettings(api_key, serving.log_requests, serving.adapter_dir, serving.cors_origins or ())
    defaults = generation.config()
    settings = generation.settings(max_running=serving.max_running, max_queued=serving.max_queued)
    adapters = serving_options.named_adapters(adapter)
    encoder_paths = serving_options.named("encoder", encoder)
    with bind(host, port) as listener:
        served: LLM | Encoder
        if pooled_task(model):
            max_length = generation.limits["max_length"]
            served = Encoder(model, adapters=adapters, max_length=max_length, **generation.compute)
        else:
            served = LLM(model, adapters=adapters, reply_format=serving.reply_format, **settings)
        encoders = {own: Encoder(path, **generation.compute) for own, path in encoder_paths.items()}
        gc.freeze()  # or each full collection would walk the libraries' objects while every stream waits
        serve_on(listener, served, name or model, http, defaults, encoders)
