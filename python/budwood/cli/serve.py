"""`budwood serve`."""

import gc
from dataclasses import fields
from pathlib import Path
from typing import Annotated

from typer import Option

from budwood.cli import options, serving_options


def command(
    model: options.Model,
    adapter: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=PATH", help="A PEFT adapter, which requests choose as `model`; may be repeated."
        ),
    ] = None,
    encoder: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]MODEL", help="An embedding model or a reranker to serve too; may be repeated."
        ),
    ] = None,
    name: Annotated[str | None, Option(help="What requests call the model.  [default: --model]")] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port; 0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="BUDWOOD_API_KEY", help="Requests must present this as their bearer token.")
    ] = None,
    max_queued: Annotated[
        int, Option(min=1, help="Most prompts that wait; one more gets status 429.")
    ] = 1024,
    max_step_tokens: Annotated[
        int, Option(min=1, help="Most tokens in one step. A long prompt takes fewer.")
    ] = 512,
    prefix_cache: Annotated[bool, Option(help="Reuse the work on prompts that begin alike.")] = True,
    log_requests: Annotated[
        bool, Option("--log-requests", help="Print a line for each request, without its text.")
    ] = False,
    adapter_dir: Annotated[
        Path | None, Option(help="Let clients load adapters from inside this folder, and unload any.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None,
        Option(metavar="ORIGIN", help="Let web pages from this origin, or * for any, call; may be repeated."),
    ] = None,
    reply_format: serving_options.ReplyFormat = None,
    *,
    prompting: options.Prompting,
    sampling: options.Sampling,
    output: options.Output,
    capacity: serving_options.Capacity,
    engine: options.Engine,
) -> None:
    """Serve a model and its adapters through OpenAI's and Anthropic's APIs. An encoder embeds or reranks.

    Example: budwood serve --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter sql=adapters/sql
    """
    from budwood.encoding import Encoder
    from budwood.generation import LLM
    from budwood.models.pretrained import pooled_task
    from budwood.server.http.listener import bind, serve_on
    from budwood.server.http.settings import HttpSettings

    settings = HttpSettings(api_key, log_requests, adapter_dir, cors_origin or ())
    defaults = sampling.config(**output.settings())
    adapters = serving_options.named_adapters(adapter)
    named_encoders = serving_options.named_encoders(encoder)
    limits = capacity.limits(max_queued=max_queued, max_step_tokens=max_step_tokens)
    with bind(host, port) as listener:
        compute = {field.name: getattr(engine, field.name) for field in fields(options.Compute)}
        served: LLM | Encoder
        if pooled_task(model):
            served = Encoder(model, adapters=adapters, max_length=capacity.max_length, **compute)
        else:
            served = LLM(
                model,
                adapters=adapters,
                prefix_cache=prefix_cache,
                limits=limits,
                reply_format=reply_format,
                **vars(engine),
                **prompting.settings(),
            )
        encoders = {own: Encoder(path, **compute) for own, path in named_encoders.items()}
        gc.freeze()  # or each full collection would walk the libraries' objects while every stream waits
        serve_on(listener, served, name or model, settings, defaults, encoders)
