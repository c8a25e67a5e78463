"""The HTTP server: it asks the script, writes the bill, and then sends the reply."""

import contextlib
import json
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self

from examples.provider import anthropic_format, gemini_format, openai_format
from examples.provider.answer import Answer
from examples.provider.bill import Charge
from examples.provider.script import Reply, Request

_WHOLE = {
    "chat": openai_format.chat,
    "completions": openai_format.completions,
    "responses": openai_format.responses,
    "embeddings": openai_format.embeddings,
    "messages": anthropic_format.messages,
    "gemini": gemini_format.generate,
    "gemini-embeddings": gemini_format.embed,
}
_STREAMED = {
    "chat": openai_format.chat_events,
    "completions": openai_format.completions_events,
    "responses": openai_format.responses_events,
    "messages": anthropic_format.messages_events,
    "gemini": gemini_format.generate_events,
}


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()


def _server_sent(answer: Answer) -> Iterator[bytes]:
    api = str(answer.request.api)
    end = b"\r\n\r\n" if api == "gemini" else b"\n\n"
    for event in _STREAMED[api](answer):
        name = f"event: {event['type']}\n".encode() if "type" in event else b""
        yield name + b"data: " + _json(event) + end
    if api in ("chat", "completions"):
        yield b"data: [DONE]" + end


def _json_array(answer: Answer) -> Iterator[bytes]:
    """How Gemini streams unless it is asked for server-sent events."""
    for number, event in enumerate(gemini_format.generate_events(answer)):
        yield (b",\r\n" if number else b"[") + _json(event)
    yield b"]"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Provider"

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments: object) -> None:
        pass

    def do_POST(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.path, headers, self.rfile.read(int(headers.get("content-length", 0))))
        self.server.requests.append(request)
        reply = self.server.script(request)
        content_type, events = self._answer(request, reply)
        self._send(reply, content_type, events if reply.raw is None else [reply.raw])

    do_GET = do_POST

    def _answer(self, request: Request, reply: Reply) -> tuple[str, Iterable[bytes]]:
        if reply.status != 200:
            error = {"type": "api_error", "code": reply.status, "message": reply.text}
            return "application/json", [_json({"type": "error", "error": error})]
        if request.api is None:
            return "application/json", [b"{}"]
        answer = Answer(request, reply)
        self.server.bill.append(answer.charge(reply.drop_after if request.stream else None))
        if not request.stream:
            return "application/json", [_json(_WHOLE[request.api](answer))]
        if request.api == "gemini" and "alt=sse" not in request.query:
            return "application/json", _json_array(answer)
        return "text/event-stream", _server_sent(answer)

    def _send(self, reply: Reply, content_type: str, events: Iterable[bytes]) -> None:
        zipper = zlib.compressobj(wbits=31) if reply.gzip else None
        for number, event in enumerate(events):
            if number == reply.stall_after:
                while not (reply.release.wait(0.02) or self.server.closed):
                    pass
            if number == reply.drop_after:
                self.close_connection = True
                return
            if reply.pause:
                time.sleep(reply.pause)
            if number == 0:
                self._send_headers(reply, content_type)
            self._write(zipper.compress(event) + zipper.flush(zlib.Z_SYNC_FLUSH) if zipper else event, reply)
        if zipper:
            self._write(zipper.flush(), reply)
        self.wfile.write(b"0\r\n\r\n")

    def _send_headers(self, reply: Reply, content_type: str) -> None:
        self.send_response(reply.status)
        headers = {"Content-Type": content_type, "Transfer-Encoding": "chunked"}
        for name, value in (
            headers | ({"Content-Encoding": "gzip"} if reply.gzip else {}) | reply.headers
        ).items():
            self.send_header(name, value)
        self.end_headers()

    def _write(self, data: bytes, reply: Reply) -> None:
        size = reply.split or len(data) or 1
        pieces = (data[start : start + size] for start in range(0, len(data), size))
        self.wfile.write(b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces))


class Provider(ThreadingHTTPServer):
    """Serves inside its `with` block. `script` chooses each reply, and may be replaced at any time."""

    request_queue_size = 256

    def __init__(self, script: Callable[[Request], Reply] = lambda request: Reply(), port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = script
        self.requests: list[Request] = []
        self.bill: list[Charge] = []
        self.closed = False

    @property
    def usd(self) -> Decimal:
        """The bill's total."""
        return sum((charge.usd for charge in self.bill), Decimal())

    def answer(self, *replies: Reply) -> None:
        """Give these replies in order, and the last one from then on."""
        waiting = iter(replies)
        self.script = lambda request: next(waiting, replies[-1])

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), name="provider", daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self.closed = True
        self.shutdown()
        self.server_close()
