"""Starts, kills and follows the replica processes of one stage."""

import json
import subprocess
import sys
import time
from pathlib import Path

FACES = ("sync", "async")


class Process:
    def __init__(self, directory, **settings):
        self.events, self.killed_at = [], None
        self.log, record = (directory / f"{settings['name']}.{kind}" for kind in ("log", "jsonl"))
        record.touch()
        self._record, self._rest = record.open(), ""
        settings = json.dumps({**settings, "record": str(record)})
        with self.log.open("w") as log:
            command = [sys.executable, "-m", "tests.faults.replica", settings]
            self.child = subprocess.Popen(
                command, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, stderr=log
            )

    def read(self):
        """The events recorded since the last call."""
        *lines, self._rest = (self._rest + self._record.read()).split("\n")
        events = [json.loads(line) for line in lines]
        self.events += events
        return events

    def kill(self):
        self.child.kill()
        self.child.wait()
        self.killed_at = time.monotonic()

    def close(self):
        self.child.kill()
        self.child.wait()
        self.child.stdin.close()
        self.read()
        self._record.close()


class Fleet:
    """One blocking and one asyncio replica at a time."""

    def __init__(self, directory, target, seed):
        self._directory, self._target, self._seed = directory, target, seed
        self.processes, self._running = [], {}
        self.turns = self.org = self._landed = 0

    def __enter__(self):
        self.start_missing()
        return self

    def start_missing(self):
        for face in FACES:
            if face not in self._running:
                name = f"{face}{len(self.processes)}"
                settings = {"face": face, "target": self._target, "name": name, "org": self.org}
                self._running[face] = Process(self._directory, seed=f"{self._seed} {name}", **settings)
                self.processes.append(self._running[face])

    def kill(self, face):
        self.follow()
        self._running.pop(face).kill()

    def follow(self):
        for process in self._running.values():
            if process.child.poll():
                raise RuntimeError(f"a replica failed:\n{process.log.read_text()}")
            for event in process.read():
                self.turns += event["event"] == "admitted"
                self._landed += event.get("landed", False)
                self.org = max(self.org, event.get("org_number", 0))

    def recover(self):
        """Wait until every replica books spend again and has emptied its backlog."""
        self.start_missing()
        since = time.monotonic()

        def is_well(process):
            recent = process.events[-2000:]
            flushed = any(event.get("since", 0) > since for event in recent)
            return flushed and any(event.get("landed") and event["at"] > since for event in recent)

        def all_are_well():
            ailing = [face for face, process in self._running.items() if not is_well(process)]
            if ailing and time.monotonic() > since + 120:
                raise TimeoutError(f"the {' and '.join(ailing)} replica did not recover")
            return not ailing

        self.wait_for(all_are_well)

    def wait_for(self, condition):
        """Gives up when the replicas have booked nothing for a long time, however slow the machine."""
        deadline, seen = 0, None
        while True:
            self.follow()
            if condition():
                return
            if seen != self._landed:
                deadline, seen = time.monotonic() + 90, self._landed
            elif time.monotonic() > deadline:
                raise TimeoutError("the replicas book nothing any more")
            time.sleep(0.03)

    def finish(self):
        for process in self._running.values():
            process.child.stdin.close()
        for process in self._running.values():
            process.child.wait(120)
        self.follow()

    def __exit__(self, *error):
        for process in self.processes:
            process.close()
