import signal
import subprocess

from tests.harness import BIN, ROOT, wait_for


def test_the_demo_shows_what_the_readme_promises(box):
    box.env |= {"RUNTIME_DIRECTORY": str(box / "run"), "STATE_DIRECTORY": str(box / "state")}
    box.launch("-c", ROOT / "config/supervisord-lite.toml")
    box.wait_until_up()
    box.wait_status("blocked:0", lambda row: row["restarts"] and row["state"] == "running")
    wait_for(lambda: "in parse (blocked.py:" in (box / "daemon.log").read_text())

    status = subprocess.run([BIN / "svctl", "status"], env=box.env, capture_output=True, text=True)
    assert "in parse (blocked.py:" in status.stdout
    rows = box.status()
    assert (rows["healthy:0"]["restarts"], rows["shell:0"]["restarts"]) == (0, 0)
    assert rows["shell:0"]["heartbeat_age"] is not None

    box.daemon.send_signal(signal.SIGINT)
    assert box.daemon.wait(30) == 0
    output = (box / "daemon.out").read_text()
    assert "healthy:0 | finished invoice" in output
    assert "timer fired" not in output
