"""The usage of a stream so far: the provider's own count once it has come, an estimate until then."""

import threading
from contextlib import suppress
from typing import Any

from redislimits.policy.amounts import MAX_CHARGE, count
from redislimits.pricing.estimates import text_size, tokens_for
from redislimits.pricing.fields import Fields, each, either_case, label, view
from redislimits.pricing.report import Report
from redislimits.pricing.responses import id_of, model_of, read_response
from redislimits.pricing.tools import billed_searches, gemini_parts, is_client_call
from redislimits.pricing.usage import Usage

_NO_REPORT = Report((0, 0, 0, 0, 0))
_COHERE_EVENTS = ("content-", "message-", "stream-", "text-generation", "tool-call-", "tool-plan-")
_BEDROCK_EVENTS = ("contentBlockDelta", "contentBlockStart", "metadata")


class StreamMeter:
    """Watches the chunks of one stream and keeps only counts. `result` is safe from any thread."""

    def __init__(self, prompt_tokens: int) -> None:
        self.seen = False
        self._prompt_tokens = count(prompt_tokens, "prompt_tokens")
        self._lock = threading.Lock()
        self._model: str | None = None
        self._id: str | None = None
        self._text = 0  # bytes
        self._known = False  # some chunk had a shape that we know
        self._other_text = 0  # in chunks that had not; beside known ones, these only repeat them
        self._tool_calls = 0
        self._report = _NO_REPORT
        self._current = False  # the report covers all the text seen
        self._final = False  # and the provider will not revise it
        self._stopped = False  # a finish reason has come, so the next report is final
        self._chat_calls: set[object] = set()
        self._searches: list[Fields] = []
        self._anthropic_usage: dict[str, Any] = {}
        self._gemini_response: str | None = None
        self._earlier: tuple[Report, ...] = ()

    def feed(self, chunk: object) -> None:
        """Note one chunk. Never raises: a chunk that cannot be read must not break the reply."""
        with self._lock, suppress(Exception):
            self.seen = True
            if isinstance(chunk, str):
                self._add_text(text_size(chunk))
            elif isinstance(chunk, bytes | bytearray):
                self._add_text(len(chunk))
            else:
                self._read(view(chunk))

    @property
    def unreadable(self) -> bool:
        """Chunks came, but nothing in them could be measured."""
        return self.seen and not (self._known or self._text or self._other_text)

    def result(self, finished: bool) -> tuple[Usage, bool]:
        """The usage so far, and whether it is an estimate. `finished`: the stream ran to its end."""
        with self._lock:
            report = self._report
            # A running count is the whole count once no more chunks can come.
            exact = self._final or (finished and self._current and report.counts[1] > 0)
            if not exact:
                report = self._estimate()
            report = report._replace(
                model=self._model,
                response_id=self._id,
                tool_calls=max(self._tool_calls, report.tool_calls),
                side_calls=report.side_calls + self._earlier,
            )
        return Usage._from_report(report), not exact

    def _estimate(self) -> Report:
        tokens_in, tokens_out, read, written, written_1h = self._report.counts
        # A reply that has begun has cost something, even if none of its text was seen.
        text = self._text if self._known else self._text + self._other_text
        tokens_out = max(tokens_out, min(tokens_for(text), MAX_CHARGE), int(self.seen))
        return self._report._replace(
            counts=(tokens_in or self._prompt_tokens, tokens_out, read, written, written_1h),
            cost=None,  # a running cost would hide the estimated part
            searches=self._report.searches or billed_searches(self._searches),
        )

    def _add_text(self, size: int) -> None:
        if size:
            self._text += size
            self._current = self._final = self._stopped = False

    def _take_usage(self, response: object, *, last: bool) -> None:
        self._report = read_response(response)
        self._current, self._final = True, last

    def _read(self, chunk: Fields) -> None:
        self._model = model_of(chunk) or self._model
        self._id = id_of(view(chunk.get("message") or chunk.get("response") or chunk)) or self._id
        kind = label(chunk.get("type") or chunk.get("event_type")) or ""
        if chunk.get("choices") is not None:
            self._openai_chat(chunk)
        elif kind == "chunk":  # the OpenAI SDK's helper; its other events repeat these chunks
            self._read(view(chunk, "chunk"))
        elif kind.startswith("response."):
            self._openai_responses(kind, chunk)
        elif kind.startswith(("message_", "content_block_")):  # not the helper's derived events
            self._anthropic(kind, chunk)
        elif kind.startswith(_COHERE_EVENTS):
            self._cohere(kind, chunk)
        elif chunk.get("candidates") is not None or either_case(chunk, "usage_metadata") is not None:
            self._gemini(chunk)
        elif any(chunk.get(name) is not None for name in _BEDROCK_EVENTS):
            self._bedrock(chunk)
        elif chunk.get("usage") is not None:
            self._take_usage(chunk, last=True)
        else:  # an unknown shape still has a length
            size = text_size([chunk, chunk.get("delta"), chunk.get("token")])
            self._other_text += size + len(view(chunk, "chunk").get("bytes") or b"")
            return
        self._known = True

    def _openai_chat(self, chunk: Fields) -> None:
        choices = each(chunk["choices"])
        for choice in choices:
            delta = view(choice, "delta")
            self._add_text(text_size(delta) + text_size(choice.get("text")))
            self._stopped |= bool(choice.get("finish_reason"))
            for call in each(delta.get("tool_calls")):
                if call.get("id") or view(call, "function").get("name"):  # only its first piece has these
                    self._chat_calls.add((choice.get("index"), call.get("index"), call.get("id")))
                    self._tool_calls = len(self._chat_calls)
        if chunk.get("usage") is not None:
            self._take_usage(chunk, last=self._stopped or not choices)
        elif (groq := view(chunk, "x_groq")).get("usage") is not None:
            self._take_usage(groq, last=True)

    def _openai_responses(self, kind: str, event: Fields) -> None:
        if kind.endswith(".delta"):
            if kind != "response.audio.delta":  # base64
                self._add_text(text_size(event.get("delta")))
        elif kind == "response.output_item.added":
            self._tool_calls += is_client_call(view(event, "item"))
        elif kind == "response.output_item.done":
            if billed_searches([item := view(event, "item")]):
                self._searches.append({"type": item["type"]})
        else:
            response = view(event, "response")
            self._model = model_of(response) or self._model
            if kind in ("response.completed", "response.incomplete", "response.failed"):
                self._take_usage(response, last=True)

    def _anthropic(self, kind: str, event: Fields) -> None:
        if kind == "content_block_delta":
            self._add_text(text_size(event.get("delta")))
        elif kind == "content_block_start":
            self._tool_calls += is_client_call(view(event, "content_block"))
        elif kind == "message_start":
            message = view(event, "message")
            self._model = model_of(message) or self._model
            self._anthropic_usage = dict(view(message, "usage"))
            self._report = read_response(self._anthropic_usage)  # its output count is only a placeholder
        elif kind == "message_delta" and (usage := view(event, "usage")).get("output_tokens") is not None:
            # Counts are cumulative, and one that has not changed may be null.
            self._anthropic_usage |= {name: value for name, value in usage.items() if value is not None}
            self._take_usage(self._anthropic_usage, last=True)

    def _cohere(self, kind: str, event: Fields) -> None:
        if kind in ("content-delta", "tool-plan-delta", "tool-call-start", "tool-call-delta"):
            self._add_text(text_size(event.get("delta")))
            self._tool_calls += kind == "tool-call-start"
        elif kind == "message-end":
            self._take_usage(event.get("delta"), last=True)
        elif kind == "text-generation":  # this and the next are the v1 API's
            self._add_text(text_size(event.get("text")))
        elif kind == "stream-end":
            self._take_usage(event.get("response"), last=True)

    def _gemini(self, chunk: Fields) -> None:
        # With automatic function calling, the SDK joins several billed responses into one stream.
        response = label(either_case(chunk, "response_id")) or self._gemini_response
        if response != self._gemini_response and self._final:
            self._earlier += (self._report,)
            self._report, self._text = _NO_REPORT, 0
            self._current = self._final = self._stopped = False
        self._gemini_response = response

        parts = gemini_parts(chunk)
        self._add_text(text_size(parts))
        self._tool_calls += sum(map(is_client_call, parts))
        blocked = either_case(view(either_case(chunk, "prompt_feedback")), "block_reason")
        stopped = any(either_case(candidate, "finish_reason") for candidate in each(chunk.get("candidates")))
        self._stopped |= stopped or bool(blocked)
        # Until its last chunk, Vertex sends usage that has no counts.
        if either_case(view(either_case(chunk, "usage_metadata")), "prompt_token_count") is not None:
            self._take_usage(chunk, last=self._stopped)

    def _bedrock(self, event: Fields) -> None:
        self._add_text(text_size(view(event, "contentBlockDelta", "delta")))
        self._tool_calls += is_client_call(view(event, "contentBlockStart", "start"))
        if event.get("metadata") is not None:
            self._take_usage(event["metadata"], last=True)
