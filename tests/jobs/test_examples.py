import shutil
import sys

import redis

from tests.harness import PATIENCE, ROOT, wait_for
from tests.servers import redis_server

EXAMPLES = ROOT / "config/examples/jobs"


def test_the_feeder_queues_each_message_once_whatever_its_last_run_left(file_store, box):
    with redis_server() as url, redis.Redis.from_url(url) as broker:
        sent = [b"stored", b"only read", b"\xff not text", b"unread"]
        ids = [broker.xadd("q", {"to": each}).decode() for each in sent]
        broker.xgroup_create("q", "jobs", id="0")
        broker.xreadgroup("jobs", "feeder-0", {"q": ">"}, count=3)
        file_store.put({"to": "stored"}, key=ids[0])

        box.env["REDIS_URL"] = url
        feeder = file_store.launch([sys.executable, EXAMPLES / "redis_feeder.py", "q"])
        file_store.wait_counts(ready=3)
        ids.append(broker.xadd("q", {"to": "new"}).decode())
        file_store.wait_counts(ready=4)
        feeder.terminate()
        assert feeder.wait(PATIENCE) == 0
        pending = broker.xpending_range("q", "jobs", "-", "+", 10)
    assert [each["message_id"].decode() for each in pending] == [ids[2]]
    seen = {}
    file_store.drain(lambda job: seen.update({job.key: job.payload["to"]}))
    assert seen == {ids[0]: "stored", ids[1]: "only read", ids[3]: "unread", ids[4]: "new"}


def test_the_example_config_sends_mail(box):
    shutil.copy(EXAMPLES / "mailer.py", box.folder)
    config = (EXAMPLES / "supervisord-lite.toml").read_text()
    folders = 'runtime_dir = "run"\nstate_dir = "state"'
    box.config.write_text(config.replace('name = "jobs-example"', folders))
    box.start()
    box.svctl("jobs", "put", "emails", '{"to": "a@example.org"}')
    wait_for(lambda: "sent to 'a@example.org'" in (box / "daemon.out").read_text())
