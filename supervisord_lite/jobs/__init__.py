"""A work loop with a ledger: jobs that survive the worker that was running them.

queue = jobs.Queue("emails")
queue.put({"to": "a@example.org"}, key="welcome-42")
queue.work(send)
"""

from supervisord_lite.jobs.database import Unavailable
from supervisord_lite.jobs.failures import Discard, Permanent, Retry
from supervisord_lite.jobs.job import Job
from supervisord_lite.jobs.limits import Refused
from supervisord_lite.jobs.queue import Queue

__all__ = ["Discard", "Job", "Permanent", "Queue", "Refused", "Retry", "Unavailable"]
