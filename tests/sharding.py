"""A stand-in for a managed service that shards behind one endpoint, as Redis Enterprise can."""

import contextlib
import socket
import socketserver
import threading
from pathlib import Path

from redis.crc import key_slot

from tests.faults.proxy import _read_frame
from tests.servers import Server

_SCRIPTS = {b"EVAL", b"EVALSHA", b"EVAL_RO", b"EVALSHA_RO", b"FCALL", b"FCALL_RO"}
_FOR_EVERY_SHARD = {b"AUTH", b"CLIENT", b"FUNCTION", b"HELLO", b"SCRIPT"}
_KEYLESS = _FOR_EVERY_SHARD | {b"CONFIG", b"INFO", b"PING", b"TIME", b"ACL", b"COMMAND"}
_ALL_KEYS = {b"DEL", b"EXISTS", b"MGET", b"UNLINK"}


def _read_words(stream):
    if not (header := stream.readline()):
        raise ConnectionError
    return [stream.read(int(stream.readline()[1:]) + 2)[:-2] for _ in range(int(header[1:]))]


def _keys(name, words):
    if name in _SCRIPTS:
        return words[3 : 3 + int(words[2])]
    if name in (b"XREAD", b"XREADGROUP"):
        streams = words[[word.upper() for word in words].index(b"STREAMS") + 1 :]
        return streams[: len(streams) // 2]
    if name in (b"XGROUP", b"XINFO"):
        return words[2:3]
    return [] if name in _KEYLESS else words[1:] if name in _ALL_KEYS else words[1:2]


class Sharded:
    """Three plain servers behind a proxy, which shows no sign of a cluster but CROSSSLOT."""

    def __init__(self, directory, **settings):
        self.shards = [Server(Path(directory) / str(number), **settings) for number in range(3)]
        self.crossslot = b"-CROSSSLOT Keys in request don't hash to the same slot\r\n"
        self.unknown = {b"CLUSTER"}
        self.keyless_scripts = 0
        self._proxy = socketserver.ThreadingTCPServer(("127.0.0.1", 0), self._serve)
        self._proxy.daemon_threads = True
        self.url = f"redis://127.0.0.1:{self._proxy.server_address[1]}"
        threading.Thread(target=self._proxy.serve_forever, args=(0.01,), name="proxy", daemon=True).start()

    def _serve(self, client, address, server):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            requests, shards = stack.enter_context(client.makefile("rb")), []
            for shard in self.shards:
                connection = stack.enter_context(socket.create_connection(("127.0.0.1", shard.port)))
                shards.append(stack.enter_context(connection.makefile("rwb")))
            while True:
                client.sendall(self._answer(_read_words(requests), shards))

    def _answer(self, words, shards):
        name = words[0].upper()
        slots = {key_slot(key) for key in _keys(name, words)}
        if name in self.unknown:
            return b"-ERR unknown command '%b'\r\n" % name
        if len(slots) > 1:
            return self.crossslot
        if name in _SCRIPTS and not slots:
            self.keyless_scripts += 1
            return b"-ERR Lua scripts without any input keys are not supported\r\n"
        request = b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in words)
        for shard in shards if name in _FOR_EVERY_SHARD else [shards[sum(slots) % len(shards)]]:
            shard.write(request)
            shard.flush()
            reply = _read_frame(shard)
        return reply

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._proxy.shutdown()
        self._proxy.server_close()
        for shard in self.shards:
            shard.stop()
