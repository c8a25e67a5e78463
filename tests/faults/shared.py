"""What the processes of one part share, through files in its directory."""

import json
import mmap
import os
import time
from pathlib import Path

LANES = 4


class Lines:
    """JSON lines that several processes append to and follow. Unbuffered, so that a kill loses none."""

    def __init__(self, path):
        self._file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o644)
        self._position = 0

    def add(self, value):
        os.write(self._file, f"{json.dumps(value)}\n".encode())

    def read(self):
        """Those added since the last call."""
        data = os.pread(self._file, os.fstat(self._file).st_size - self._position, self._position)
        data = data[: data.rfind(b"\n") + 1]
        self._position += len(data)
        return json.loads(b"[%b]" % b",".join(data.splitlines()))

    def close(self):
        os.close(self._file)


class Dials:
    """How far the replicas' own clock is stepped, and the organisation that each lane of callers is in."""

    def __init__(self, directory):
        with (Path(directory) / "dials").open("a+b") as file:
            file.truncate(8 * (LANES + 1))
            self._numbers = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def clock(self):
        return time.time() + self._numbers[LANES]

    def step_clock(self, seconds):
        self._numbers[LANES] = seconds

    def org(self, lane):
        return f"{'capped' if lane else 'open'}{lane}-{self._numbers[lane]}"

    def leave(self, lane, org):
        if self.org(lane) == org:
            self._numbers[lane] += 1
