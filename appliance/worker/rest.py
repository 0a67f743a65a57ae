"""How long a worker's I/O threads rest. Each of their calls takes the interpreter from the engines.

The more jobs a worker holds, the longer the rest, and the more each call then does.
"""

import time

SECONDS_PER_JOB = 0.0004
LONGEST_SECONDS = 0.1


def rest(jobs: int, *, at_least: float = 0) -> None:
    time.sleep(min(max(jobs * SECONDS_PER_JOB, at_least), LONGEST_SECONDS))
