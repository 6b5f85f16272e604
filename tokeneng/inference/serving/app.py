"""The HTTP side of `serve`."""

import asyncio
import json
import secrets
import socket
import threading
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from .batching import Batcher, Worker
from .completion import Completion, Piece
from .protocol import BODY_BYTES, ChatRequest, parse_request

QUEUE = 64  # Requests beyond one batch.
UPLOAD_SECONDS = 60


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": None}}


def as_refusal(error: Exception) -> Refusal:
    """Only a ValueError is meant for the client. Any other may name this machine's files."""
    if isinstance(error, ValueError):
        return Refusal(400, str(error)[:500])
    return Refusal(500, "The model failed. The server's log has the cause.")


def is_local(host: str | None) -> bool:
    with suppress(ValueError):
        return ip_address(host or "").is_loopback
    return host == "localhost"


async def pieces_from(events: asyncio.Queue[Piece | Exception]) -> AsyncIterator[Piece]:
    while True:
        event = await events.get()
        if isinstance(event, Exception):
            raise as_refusal(event)
        yield event
        if event.finish_reason:
            return


def choice(asked: ChatRequest, piece: Piece, **content: object) -> dict[str, Any]:
    logprobs = {"content": piece.logprobs} if asked.logprobs else None
    return {"index": 0, **content, "logprobs": logprobs, "finish_reason": piece.finish_reason}


class Service:
    def __init__(self, worker: Worker, name: str, marks: dict[str, Any], key: str) -> None:
        self.worker = worker
        self.batcher = Batcher(worker)
        self.card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tokeneng"}
        self.marks = marks  # What each reply says of the export.
        self.key = key
        self.open_requests = 0

    def admit(self, request: web.Request) -> None:
        """Without a key, a web page must not reach the server through its visitor's browser."""
        if self.key:
            given = request.headers.get("Authorization", "").partition(" ")[2].strip()
            if not secrets.compare_digest(given.encode(errors="replace"), self.key.encode(errors="replace")):
                raise Refusal(401, "The API key is missing or wrong.")
        elif not is_local(request.url.host):
            raise Refusal(403, "Without an API key, this server answers only as localhost or 127.0.0.1.")
        if request.method == "POST" and request.content_type != "application/json":
            raise Refusal(415, "Send JSON, with the header Content-Type: application/json.")

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self.admit(request)
            return await handler(request)
        except web.HTTPClientError as error:
            refusal = Refusal(error.status, f"{error.reason}. This server has /v1/models and /v1/chat/completions.")
        except Refusal as error:
            refusal = error
        except ValueError as error:
            refusal = as_refusal(error)
        return web.json_response(refusal.body, status=refusal.status)

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.card["id"]):
            raise Refusal(404, f"This server has only the model {self.card['id']}.")

    async def models(self, request: web.Request) -> web.Response:
        self.check_model(name := request.match_info.get("name"))
        return web.json_response(self.card if name else {"object": "list", "data": [self.card]})

    async def read(self, request: web.Request) -> tuple[ChatRequest, list[bytes]]:
        too_large = Refusal(413, f"The request is over {BODY_BYTES >> 20} MiB. Send smaller images.")
        if (request.content_length or 0) > BODY_BYTES:
            raise too_large
        try:
            body = await asyncio.wait_for(request.read(), UPLOAD_SECONDS)
        except web.HTTPRequestEntityTooLarge:
            raise too_large from None
        except TimeoutError, ConnectionError:
            raise Refusal(408, f"The request did not arrive within {UPLOAD_SECONDS} seconds.") from None
        asked, images = await asyncio.to_thread(parse_request, body)
        self.check_model(asked.model)
        if asked.check and not self.worker.checks:
            raise Refusal(400, "This export has no self-check. Leave out `check`.")
        return asked, images

    async def complete(self, request: web.Request) -> web.StreamResponse:
        """A client that hangs up cancels this, which stops its row."""
        if self.open_requests >= QUEUE + self.worker.batch_size:
            raise Refusal(429, f"{QUEUE} requests are waiting already. Try again later.")
        self.open_requests += 1
        completion = None
        try:
            events: asyncio.Queue[Piece | Exception] = asyncio.Queue()
            loop: Any = asyncio.get_running_loop()
            emit = partial(loop.call_soon_threadsafe, events.put_nowait)
            completion = Completion(*await self.read(request), self.worker.spelling, emit)
            self.batcher.add(completion)
            head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
            head |= {"model": self.card["id"], **self.marks}
            if completion.asked.stream:
                return await self.stream(request, completion, pieces_from(events), head)
            (piece,) = [piece async for piece in pieces_from(events)]
            answer = choice(completion.asked, piece, message={"role": "assistant", "content": piece.text})
            body = {"object": "chat.completion", "choices": [answer], "usage": completion.usage}
            return web.json_response(head | body | completion.findings)
        finally:
            self.open_requests -= 1
            if completion:
                completion.abandon()

    async def stream(
        self, request: web.Request, completion: Completion, pieces: AsyncIterator[Piece], head: dict[str, Any]
    ) -> web.StreamResponse:
        """The response begins with the first piece, so that a fault before it has its own status."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        head = head | {"object": "chat.completion.chunk"}

        async def write(body: dict[str, Any]) -> None:
            await response.prepare(request)
            await response.write(f"data: {json.dumps(body)}\n\n".encode())

        with suppress(ConnectionError):
            try:
                async for piece in pieces:
                    delta = {"content": piece.text} | ({} if response.prepared else {"role": "assistant"})
                    findings = completion.findings if piece.finish_reason else {}
                    await write(head | {"choices": [choice(completion.asked, piece, delta=delta)]} | findings)
                if completion.asked.stream_options.include_usage:
                    await write(head | {"choices": [], "usage": completion.usage})
            except Refusal as refusal:
                if not response.prepared:
                    raise
                await write(refusal.body)
            await response.write(b"data: [DONE]\n\n")
        return response

    async def run_batcher(self, _: web.Application) -> AsyncIterator[None]:
        self.batcher.start()
        yield
        await asyncio.to_thread(self.batcher.close)

    def run(self, listener: socket.socket) -> None:
        app = web.Application(middlewares=[self.guard], client_max_size=BODY_BYTES + 1)
        app.router.add_get("/v1/models", self.models)
        app.router.add_get("/v1/models/{name:.+}", self.models)
        app.router.add_post("/v1/chat/completions", self.complete)
        app.cleanup_ctx.append(self.run_batcher)
        is_main = threading.current_thread() is threading.main_thread()
        web.run_app(
            app, sock=listener, handler_cancellation=True, handle_signals=is_main, shutdown_timeout=2, print=None
        )
