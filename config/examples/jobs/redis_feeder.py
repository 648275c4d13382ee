"""`python redis_feeder.py NAME` moves the Redis stream NAME into the queue of the same name.

A message is acknowledged only once its job is stored. A crash between the two brings the message
back, and then its id, which is the job's key, keeps it from being queued twice.
"""

import os
import sys

import redis

from supervisord_lite import heartbeat, jobs
from supervisord_lite.worker import Lifecycle

GROUP = "jobs"
CONSUMER = f"feeder-{os.environ.get('SV_INSTANCE', 0)}"

stream = sys.argv[1]
queue = jobs.Queue(stream)
broker = redis.Redis.from_url(os.environ["REDIS_URL"], socket_timeout=10)


def read(after):
    answer = broker.xreadgroup(GROUP, CONSUMER, {stream: after}, count=100, block=500)
    return answer[0][1] if answer else []


def move(message_id, fields):
    try:
        if fields:  # none are left of a message that was deleted from the stream
            payload = {name.decode(): value.decode() for name, value in fields.items()}
            queue.put(payload, key=message_id.decode())
    except (jobs.Refused, UnicodeDecodeError) as error:
        print(f"message {message_id.decode()} stays pending in Redis: {error}")
    else:
        broker.xack(stream, GROUP, message_id)


try:
    broker.xgroup_create(stream, GROUP, id="0", mkstream=True)
except redis.ResponseError as error:
    if "BUSYGROUP" not in str(error):
        raise

# When Redis or the database is away, this exits and the supervisor restarts it with backoff.
with Lifecycle() as life:
    after = "0"  # first what an earlier run read and did not acknowledge; ">" is what is new
    while not life.stopping:
        heartbeat.beat()
        messages = read(after)
        for message in messages:
            move(*message)
            heartbeat.beat()
        after = messages[-1][0] if messages and after != ">" else ">"
