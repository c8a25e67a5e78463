"""The limiter that `redislimits export --app` is given."""

import json
import os

from redislimits import Limiter
from tests.faults.workload import connect, options

os.nice(5)  # as the replicas do
limiter = Limiter(connect("sync", json.loads(os.environ["FAULTS_TARGET"]), 2), **options(True, timeout=5))
