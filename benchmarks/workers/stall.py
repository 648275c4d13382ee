"""A Python worker whose first run beats for a while and then hangs in C code."""

import os
import sys
import time

RECORDS = os.path.join(os.path.dirname(__file__), "records")


def work(beat, seconds):
    started = time.monotonic()
    with open(RECORDS, "a", buffering=1) as records:
        first_run = not records.tell()
        records.write(f"{os.getpid()} start {started}\n")
        while True:
            last = time.monotonic()
            beat()
            if first_run and last > started + seconds:
                records.write(f"{os.getpid()} stall {last}\n")
                hold_the_gil()
            time.sleep(0.05)


def hold_the_gil():
    sum(range(1 << 62))  # unlike a regex or a sleep, this never looks for signals


if __name__ == "__main__":
    from supervisord_lite import heartbeat

    work(heartbeat.beat, float(sys.argv[1]))
