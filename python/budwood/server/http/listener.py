"""Starting the server. This module imports no web library, so a missing extra gets a plain message."""

import errno
import ipaddress
import socket
import sys
from collections.abc import Mapping, Sequence

from budwood.encoding import Encoder
from budwood.errors import InvalidArgumentError
from budwood.generation import LLM, GenerateConfig
from budwood.io.paths import StrPath, as_path
from budwood.server.encoders import ServedEncoders
from budwood.server.http.settings import HttpSettings
from budwood.server.model import ServedModel
from budwood.terminal import printable


def serve(
    llm: LLM | Encoder,
    name: str,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    defaults: GenerateConfig | None = None,
    log_requests: bool = False,
    encoders: Mapping[str, Encoder] | None = None,
    adapter_dir: StrPath | None = None,
    cors_origins: Sequence[str] = (),
) -> None:
    """Serve a model and its adapters through OpenAI's and Anthropic's APIs, until SIGTERM or Ctrl-C.

    Args:
        llm: The model, with its adapters, its draft and its limits; or an encoder.
        name: What requests call the model. Its adapters go by their own names.
        host: The address to listen on.
        port: The port; 0 takes a free one.
        api_key: What requests must present as their bearer token.
        defaults: Settings for the requests that leave them out.
        log_requests: Print a line on stderr for each request, without its text.
        encoders: Further models for /v1/embeddings and /v1/rerank, by name.
        adapter_dir: Lets clients load adapters from inside this folder, and unload any.
        cors_origins: The origins of the web pages that may call the server; "*" is any.
    """
    origins = (cors_origins,) if isinstance(cors_origins, str) else tuple(cors_origins)
    settings = HttpSettings(
        api_key, log_requests, None if adapter_dir is None else as_path(adapter_dir), origins
    )
    with bind(host, port) as listener:
        serve_on(listener, llm, name, settings, defaults, encoders)


def bind(host: str, port: int) -> socket.socket:
    """A socket that holds the address. Connections wait until the server is ready."""
    listener = None
    try:
        # asyncio turns Nagle's delay off only for sockets that name their protocol.
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()  # until then, a second server could bind the port too
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        about_port = getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES)
        raise InvalidArgumentError(
            f"cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}; "
            f"choose another {'port' if about_port else 'host, such as 127.0.0.1'}"
        ) from None
    return listener


def serve_on(
    listener: socket.socket,
    llm: LLM | Encoder,
    name: str,
    settings: HttpSettings,
    defaults: GenerateConfig | None,
    encoders: Mapping[str, Encoder] | None = None,
) -> None:
    """`serve`, on a socket that is bound already."""
    from budwood.server.http.lifecycle import Server

    model, encoders = None, encoders or {}
    if name in encoders:
        raise InvalidArgumentError(f"two models are called {name!r}; rename one")
    if isinstance(llm, Encoder):
        encoders = {name: llm, **encoders}
    else:
        model = ServedModel(llm, name, llm.scheduler(), defaults)
        # Defaults that cannot work would fail each request.
        model.loop.scheduler.inputs.make_request([0], model.defaults, None, stream=False)
    names = model.names if model else ()
    served = ServedEncoders(encoders, names)
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"

    def announce() -> None:
        print(
            printable(f"serving {', '.join((*names, *served.targets))} at {url}"), file=sys.stderr, flush=True
        )

    if settings.api_key is None and not ipaddress.ip_address(host).is_loopback:
        print("warning: anyone who can reach this address may use the model; set an API key", file=sys.stderr)
    Server(model, settings, announce, served).run([listener])
