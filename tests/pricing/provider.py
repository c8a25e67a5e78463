"""A provider on loopback, so that frameworks build their objects from real replies.

Every reply has the same counts. A request that offers tools, and has no tool's result yet, is asked
to run the first of them. Under /status/N, every reply is an error with that status.
"""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

WORDS = ["Four", " and", " two", " six"]
GPT, CLAUDE = "gpt-5.4", "claude-sonnet-4-5-20250929"
CHAT_USAGE = {
    "prompt_tokens": 150_000,
    "completion_tokens": 300,
    "total_tokens": 150_300,
    "prompt_tokens_details": {"cached_tokens": 100_000},
    "completion_tokens_details": {"reasoning_tokens": 100},
}
RESPONSES_USAGE = {
    "input_tokens": 150_000,
    "output_tokens": 300,
    "total_tokens": 150_300,
    "input_tokens_details": {"cached_tokens": 100_000, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 100},
}
CLAUDE_INPUT = {
    "input_tokens": 1000,
    "cache_read_input_tokens": 140_000,
    "cache_creation_input_tokens": 9000,
    "cache_creation": {"ephemeral_5m_input_tokens": 3000, "ephemeral_1h_input_tokens": 6000},
}
# What a reply costs. Two of them together are longer than either model's cheapest tier.
GPT_USD = "0.1545"  # 50,000 at $2.50, 100,000 at $0.25 and 300 at $15
CLAUDE_USD = "0.09675"  # 1,000 at $3, 140,000 at $0.30, 3,000 at $3.75, 6,000 at $6 and 300 at $15
_ids = count()


def chat(request, tool):
    head = {"id": f"chatcmpl-{next(_ids)}", "created": 1, "model": GPT}
    if tier := request.get("service_tier"):
        head["service_tier"] = tier
    call = {"index": 0, "id": "call_1", "type": "function", "function": {"name": tool, "arguments": "{}"}}
    finish = "tool_calls" if tool else "stop"
    if not request.get("stream"):
        message = {"role": "assistant", **({"tool_calls": [call]} if tool else {"content": "".join(WORDS)})}
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return {**head, "object": "chat.completion", "choices": [choice], "usage": CHAT_USAGE}
    head["object"] = "chat.completion.chunk"
    deltas = [{"tool_calls": [call]}] if tool else [{"content": word} for word in WORDS]
    return [
        *({**head, "choices": [{"index": 0, "delta": {"role": "assistant", **delta}}]} for delta in deltas),
        {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
        {**head, "choices": [], "usage": CHAT_USAGE},
    ]


def responses(request, tool):
    text = {"type": "output_text", "text": "".join(WORDS), "annotations": []}
    item = {"id": "i", "status": "completed", "type": "message", "role": "assistant", "content": [text]}
    if tool:
        item = {"id": "i", "type": "function_call", "call_id": "call_1", "name": tool, "arguments": "{}"}
    settings = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    head = {"id": f"resp_{next(_ids)}", "created_at": 1, "object": "response", "model": GPT, **settings}
    whole = {**head, "status": "completed", "output": [item], "usage": RESPONSES_USAGE}
    if not request.get("stream"):
        return whole
    place = {"item_id": "i", "output_index": 0, "content_index": 0, "logprobs": []}
    events = [
        ("created", {"response": {**head, "status": "in_progress", "output": []}}),
        ("output_item.added", {"output_index": 0, "item": item if tool else {**item, "content": []}}),
        *(("output_text.delta", {**place, "delta": word}) for word in ([] if tool else WORDS)),
        ("output_item.done", {"output_index": 0, "item": item}),
        ("completed", {"response": whole}),
    ]
    return [{"type": f"response.{kind}", "sequence_number": 0, **fields} for kind, fields in events]


def messages(request, tool):
    head = {"id": f"msg_{next(_ids)}", "type": "message", "role": "assistant", "model": CLAUDE}
    call = {"type": "tool_use", "id": "toolu_1", "name": tool, "input": {}}
    stop = {"stop_reason": "tool_use" if tool else "end_turn"}
    usage = {**CLAUDE_INPUT, "output_tokens": 300}
    if geo := request.get("inference_geo"):
        usage["inference_geo"] = geo
    if not request.get("stream"):
        block = call if tool else {"type": "text", "text": "".join(WORDS)}
        return {**head, **stop, "content": [block], "usage": usage}
    deltas = [] if tool else [{"type": "text_delta", "text": word} for word in WORDS]
    closing = {name: usage[name] for name in usage if name.endswith("tokens")}  # as the API sends it
    block = call if tool else {"type": "text", "text": ""}
    return [
        {"type": "message_start", "message": {**head, "content": [], "usage": {**usage, "output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": closing},
        {"type": "message_stop"},
    ]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        request, tool = json.loads(body), None
        if request.get("tools") and b"call_1" not in body and b"toolu_1" not in body:
            first = request["tools"][0]
            tool = first.get("function", first)["name"]
        if self.path.startswith("/status/"):
            self.send_response(int(self.path.split("/")[2]))
            self.send_header("content-length", "0")
            self.end_headers()
            return
        api = self.path.partition("?")[0].rpartition("/")[2]
        reply = {"completions": chat, "responses": responses, "messages": messages}[api](request, tool)
        if isinstance(reply, dict):
            kind, text = "application/json", json.dumps(reply)
        else:
            names = (f"event: {event['type']}\n" if "type" in event else "" for event in reply)
            events = (
                f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(names, reply, strict=True)
            )
            kind, text = "text/event-stream", "".join(events) + "data: [DONE]\n\n" * (api == "completions")
        with suppress(ConnectionError):  # a test may stop reading
            self.send_response(200)
            self.send_header("content-type", kind)
            self.send_header("content-length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


@contextmanager
def serving():
    """Gives the provider's address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
