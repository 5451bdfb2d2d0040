"""What every request passes: the key, the limits, and a watch for its client leaving."""

import asyncio
import contextlib
import hmac
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from regard._serve.errors import ApiError, log_failure
from regard._serve.protocol import MOST_BODY_BYTES

BODY_SECONDS = 60
_CLIENT_LEFT = 499


class Places:
    """Each request in the server holds one for each of its choices."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.taken = 0

    def take(self, count: int, until: contextlib.ExitStack) -> None:
        if self.taken + count > self.most:
            message = f"the server has {self.taken} requests, and takes {self.most}: try again"
            raise ApiError(429, message, code="queue_full")
        self.taken += count
        until.callback(self._give_back, count)

    def _give_back(self, count: int) -> None:
        self.taken -= count


def cleanup_of(scope: Scope) -> contextlib.ExitStack:
    """It is closed when the response has ended, or the client has left."""
    cleanup: contextlib.ExitStack = scope["regard.cleanup"]
    return cleanup


async def _read_body(headers: Headers, receive: Receive) -> bytes | None:
    too_large = ApiError(413, f"the body has more than {MOST_BODY_BYTES:,} bytes")
    if int(headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > MOST_BODY_BYTES:
                    raise too_large
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        raise ApiError(408, f"the body took more than {BODY_SECONDS} seconds") from None
    return None


class Gate:
    def __init__(
        self, app: ASGIApp, key: str | None, places: Places, count: Callable[[Scope, int], None]
    ) -> None:
        self._app = app
        self._key = key
        self._places = places
        self._count = count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _CLIENT_LEFT

        async def answer(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        with contextlib.ExitStack() as scope["regard.cleanup"]:
            try:
                if (body := await self._admit(scope, receive)) is not None:
                    await self._run(scope, body, receive, answer)
            except ApiError as error:
                await error.response()(scope, receive, answer)
            except Exception as error:  # The app has answered it already.
                log_failure(error)
        self._count(scope, status)

    async def _admit(self, scope: Scope, receive: Receive) -> bytes | None:
        headers = Headers(scope=scope)
        if self._key is not None and scope["path"] != "/health":
            kind, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode("latin-1"), self._key.encode())
            if kind.lower() != "bearer" or not is_right:
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        if scope["method"] != "POST":
            return b""  # Health and metrics answer under any load.
        self._places.take(1, cleanup_of(scope))
        return await _read_body(headers, receive)

    async def _run(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})

        async def respond() -> None:
            await self._app(scope, unread.get, send)

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            response.cancel()

        response = asyncio.create_task(respond())
        watcher = asyncio.create_task(watch())
        await asyncio.wait([response])
        watcher.cancel()
        if not response.cancelled():
            response.result()
