"""A loopback proxy that holds each request back, as a network would."""

import contextlib
import multiprocessing
import socket
import threading
import time
from collections.abc import Iterator


def _pump(source: socket.socket, sink: socket.socket, seconds: float) -> None:
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 20):
            if seconds:
                time.sleep(seconds)
            sink.sendall(data)


def _serve(listener: socket.socket, port: int, seconds: float) -> None:
    while True:
        client, upstream = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        threading.Thread(target=_pump, args=(client, upstream, seconds)).start()
        threading.Thread(target=_pump, args=(upstream, client, 0)).start()


@contextlib.contextmanager
def delayed(port: int, seconds: float) -> Iterator[str]:
    """The URL of the server on `port`, with `seconds` added to every round trip."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        proxy = multiprocessing.get_context("spawn").Process(target=_serve, args=(listener, port, seconds))
        proxy.start()
        try:
            yield f"redis://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            proxy.kill()
            proxy.join()
