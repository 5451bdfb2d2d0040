"""`regard serve`."""

import ipaddress
import socket
from typing import Annotated

import typer

from regard.cli._shared import CacheType, Quantize, WeightType, load_model, note


def _bound(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host!r}, port {port}: {error.strerror}") from None
    return listener


def serve(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="Folders or GGUF files, on the disk or on the Hugging Face Hub.",
        ),
    ],
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="REGARD_API_KEY", help="Clients must then send it.")
    ] = None,
    cache_mb: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=1 << 30,
            help="Each model's budget for keys and values, in MiB. Default: 1,024, or the size of "
            "its weights.",
        ),
    ] = None,
    max_running: Annotated[
        int, typer.Option(min=1, max=4096, help="The requests that a model runs at once.")
    ] = 64,
    max_requests: Annotated[
        int, typer.Option(min=1, help="The most that run or wait. Further ones get a 429.")
    ] = 512,
    invariant: Annotated[
        bool,
        typer.Option(
            help="Without it long contexts are faster, but a reply may depend on the load."
        ),
    ] = True,
    cache_dtype: CacheType = None,
    dtype: WeightType = None,
    quantize: Quantize = None,
) -> None:
    """Serve models over HTTP, in OpenAI's protocol."""
    try:
        from regard._serve import app, metrics, served
    except ModuleNotFoundError as error:
        raise ValueError(f"{error.name} is missing: install regard[serve]") from None
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise ValueError("the API key must be ASCII, not empty, and without white space")
    with _bound(host, port) as listener:  # Before the models, which take a while.
        counts = metrics.Metrics()
        models = {
            name: served.Served(
                name,
                load_model(name, dtype=dtype, quantize=quantize),
                counts,
                cache_dtype=cache_dtype,
                cache_bytes=cache_mb and cache_mb << 20,
                max_running=max_running,
                invariant=invariant,
            )
            for name in dict.fromkeys(names)
        }
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            note("warning: there is no --api-key, so anyone who reaches this port may use it")
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        app.run(
            models,
            counts,
            listener,
            api_key,
            max_requests,
            lambda: note(f"Serving {', '.join(models)} at {url}"),
        )
