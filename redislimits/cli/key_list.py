"""A ledger's keys, with what each is for and the `redis-cli` command that reads it."""

import re
import ssl
from dataclasses import dataclass

from rich.text import Text

from redislimits.cli.output import Line, shell, span, styled
from redislimits.cli.scanning import scan
from redislimits.cli.session import Session
from redislimits.ledger import keys
from redislimits.ledger.calls import text

_MEANINGS = {
    "": "the windows' counters",
    keys.HOLDS: "open turns, and what they hold",
    keys.LEASES: "when each open turn's lease lapses",
    keys.LOG: "running totals by time, for rolling windows",
    keys.RETURNED: "messages given back to rolling windows",
    keys.RECEIPTS: "recent writes, so that a retry applies once",
    keys.JOURNAL: "every charge, newest first",
    keys.SETTINGS: "the block and personal ceilings",
}
# Logs and journals can be long, so these read the newest few.
_READS = {
    "hash": ("HGETALL",),
    "zset": ("ZRANGE", "-10", "-1", "WITHSCORES"),
    "list": ("LRANGE", "0", "9"),
    "string": ("GET",),
}
_FLAGS = {
    "path": "-s",
    "host": "-h",
    "port": "-p",
    "db": "-n",
    "username": "--user",
    "ssl_ca_certs": "--cacert",
    "ssl_certfile": "--cert",
    "ssl_keyfile": "--key",
}


@dataclass(frozen=True)
class Key:
    key: str
    type: str
    ttl: int | None  # seconds
    meaning: str
    command: str


def _redis_cli(session: Session) -> list[str]:
    if session.in_memory:
        return ["redis-cli"]
    address = session.address()
    words = [
        word for name, flag in _FLAGS.items() if address.get(name) for word in (flag, str(address[name]))
    ]
    if address["tls"]:
        words += (
            ["--tls", "--insecure"] if address.get("ssl_cert_reqs") in ("none", ssl.CERT_NONE) else ["--tls"]
        )
    return ["redis-cli", *(["-c"] if session.clustered else []), *words]


def _meaning(key: str) -> str:
    chat, suffix = re.findall(r"^(:chat:[^:]+)?(.*)", key.partition("}")[2])[0]
    meaning = _MEANINGS.get(suffix, "not a key that this release knows")
    return f"of one chat: {meaning}" if chat else meaning


def read_keys(session: Session, home: str) -> list[Key]:
    """A subject's hash, and every key that shares its hash tag."""
    program, found = _redis_cli(session), []
    for key in sorted(key for batch in scan(session, home, one_slot=True) for key in batch):
        kind, ttl = text(session.ask("TYPE", key)), session.ask("TTL", key)
        if kind != "none":  # it may have gone since the scan
            read, *arguments = _READS.get(kind, ("TYPE",))
            command = shell(*program, read, key, *arguments)
            found.append(Key(key, kind, None if ttl < 0 else ttl, _meaning(key), command))
    return found


def keys_page(session: Session, found: list[Key]) -> list[Line]:
    lines: list[Line] = []
    for key in found:
        life = "never expires" if key.ttl is None else f"expires in {span(key.ttl)}"
        lines.append(Text.assemble(styled(key.key, "bold"), styled(f"  {key.type}, {life}", "dim")))
        lines += [f"  {key.meaning}", styled(f"  {key.command}", "cyan")]
    if not session.in_memory and session.address().get("password"):
        lines += ["", "Put the password in REDISCLI_AUTH first."]
    return lines
