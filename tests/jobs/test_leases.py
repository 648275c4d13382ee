"""Rescue with no supervisor."""

import signal
import subprocess

import pytest

from tests.harness import PATIENCE, require


def test_a_hung_job_ends_its_worker_and_comes_back_when_the_lease_ends(store):
    job_id = store.put(1)
    source = """
        def stuck(job):
            note("started")
            time.sleep(600)
        queue.work(stuck, timeout=1)
    """
    assert store.spawn(source).wait(PATIENCE) != 0
    store.spawn("queue.work(print, retries=[])")
    store.wait_counts(dead=1)
    assert store.reasons(job_id) == ["lost"]
    stderr = (store.box / "stderr").read_text()
    assert "q job 1 has run past its timeout" in stderr
    assert "in stuck" in stderr


def test_a_stop_excuses_only_the_attempt_that_it_cut_off(file_store):
    job_id = file_store.put(1)
    source = "queue.work(lambda job: (note(job.attempt), wait_for_file('go')), retries=[])"
    for turn in (1, 2):
        worker = file_store.spawn(source)
        file_store.notes(turn)
        if turn == 1:
            worker.terminate()
            file_store.wait_until_stop_is_noted()
        worker.kill()
        worker.wait()
        file_store.skip_ahead()
    file_store.drain(pytest.fail, retries=[])
    assert (file_store.notes(), file_store.reasons(job_id)) == (["1", "1"], ["lost"])


@pytest.mark.parametrize(
    "hang",
    ["ctypes.PyDLL(None).sleep(600)", "os.kill(os.getpid(), signal.SIGSTOP)"],
    ids=["holding the GIL", "stopped"],
)
def test_a_job_never_runs_on_beside_its_retry(file_store, hang):
    file_store.put(1)
    source = f"""
        import ctypes, fcntl
        def handler(job):
            lock = open("lock", "w")
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if job.attempt == 1:
                {hang}
        queue.work(handler, timeout=1, retries=[0])
    """
    workers = [file_store.spawn(source) for _ in range(2)]
    file_store.wait_counts(done=1)
    assert {worker.poll() for worker in workers} == {None, -signal.SIGKILL}


def test_the_timer_also_ends_the_first_process_of_a_container(file_store):
    container = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
    require(subprocess.run([*container, "true"]).returncode == 0, "pid namespaces")
    file_store.put(1)
    source = """
        import ctypes
        queue.work(lambda job: (note(os.getpid()), ctypes.PyDLL(None).sleep(600)), timeout=1)
    """
    assert file_store.spawn(source, wrapper=container).wait(PATIENCE) == 1
    assert file_store.notes() == ["1"]


def test_the_timer_spares_a_worker_whose_job_has_ended(file_store):
    file_store.put("first")
    file_store.put("later", delay=3.5)
    worker = file_store.spawn("queue.work(lambda job: None, timeout=1)")
    file_store.wait_counts(done=2)
    assert worker.poll() is None


def test_a_clock_that_jumps_ahead_does_not_take_a_job_from_a_living_worker(store):
    store.put(1)
    store.spawn("queue.work(lambda job: (note('started'), wait_for_file('go')))")
    store.notes(1)
    store.skip_ahead()
    store.drain(pytest.fail, retries=[0])
    assert (store.counts(), store.failures()) == ({"running": 1}, 0)
