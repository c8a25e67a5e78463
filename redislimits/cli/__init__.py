"""The `redislimits` command."""

import sys

__all__ = ["main"]


def main() -> None:
    # Imported late: the demo's replica processes import this package too, and need no parser.
    from redislimits.cli.commands import run

    sys.exit(run(sys.argv[1:]))
