"""A work loop that beats once a turn, and finishes the job in hand when asked to stop."""

import itertools
import time

from supervisord_lite import heartbeat
from supervisord_lite.worker import Lifecycle

with Lifecycle() as life:
    for number in itertools.count(4711):
        heartbeat.beat()
        with heartbeat.task(f"invoice {number}"):
            time.sleep(1.2)
        if life.stopping:
            print(f"finished invoice {number}; stopping")
            break
        if number % 3 == 0:
            print(f"sent invoice {number}")
