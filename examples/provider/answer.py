"""A scripted reply, cut to what its request allows."""

import re
import uuid

from examples.provider.bill import Charge
from examples.provider.script import Reply, Request


class Answer:
    def __init__(self, request: Request, reply: Reply) -> None:
        self.request, self.id = request, uuid.uuid4().hex
        self.model, self.reports_usage = reply.model or request.model, reply.usage
        words = [] if "embeddings" in str(request.api) else re.findall(r"\s*\S+", reply.text)
        tool = reply.tool if request.tools_allowed else None
        wanted = len(words) + bool(tool) if reply.output_tokens is None else reply.output_tokens
        tokens = wanted if request.cap is None else min(wanted, request.cap)
        self.cut = tokens < wanted
        self.words = words[:tokens] if self.cut else words
        self.text = "".join(self.words)
        self.tool, self.arguments = None if self.cut else tool, reply.arguments
        self.input_tokens = len(request.prompt.split()) if reply.input_tokens is None else reply.input_tokens
        self.output_tokens, self.cached_tokens = tokens * request.choices, reply.cached_tokens

    def finish_reason(self, *, stop: str, cut: str, tool: str) -> str:
        return cut if self.cut else tool if self.tool else stop

    def charge(self, events: int | None) -> Charge:
        """A stream that breaks after so many events is billed for no more words than that."""
        output = self.output_tokens if events is None else min(self.output_tokens, events)
        return Charge(self.request, self.input_tokens, output, self.cached_tokens)
