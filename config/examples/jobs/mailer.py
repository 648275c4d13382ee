"""Pretends to send mail. Try {"to": "a@example.org"}, {"to": "nobody"} and {"to": "hang@x"}."""

import time

from supervisord_lite import jobs


def deliver(address):
    if address.startswith("hang@"):
        time.sleep(3600)  # a mail server that has gone silent
    print(f"sent to {address!r}")


def send(job):
    address = job.payload["to"]
    if "@" not in address:
        raise jobs.Permanent(f"not an address: {address!r}")
    job.once("deliver", deliver, address)


jobs.Queue("emails").work(send, timeout=2, retries=[1, 5])
