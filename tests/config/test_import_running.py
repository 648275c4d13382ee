"""Imported files under the real daemon."""

import json
import sys

from tests.harness import wait_for

REPORT = """
    import json, os, signal, sys
    def stop(number, _):
        print("stopped by", signal.Signals(number).name)
        sys.exit()
    signal.signal(signal.SIGUSR1, stop)
    print("trouble", file=sys.stderr)
    names = ("SUPERVISOR_PROCESS_NAME", "TOKEN")
    print(json.dumps([sys.argv[1:], os.getcwd(), os.umask(0), *map(os.environ.get, names)]))
    signal.pause()
"""


def import_and_start(box, name):
    box.config.write_text('daemon = { runtime_dir = "run", state_dir = "state" }\n')
    result = box.svctl("import", box / name)
    with box.config.open("a") as config:
        config.write(result.stdout)
    box.svctl("check")
    box.start()
    return result


def test_a_supervisord_fleet_runs_as_it_did(box):
    box.write("app/report.py", REPORT)
    box.write("supervisord.conf", "[supervisord]\n[include]\nfiles=app/*.conf")
    box.write(
        "app/mail.conf",
        f"""
        [program:mail]
        command={sys.executable} report.py %(process_num)02d "a  b" %%h $HOME
        process_name=mail_%(process_num)d
        numprocs=%(ENV_N)s
        numprocs_start=1
        directory=%(here)s
        umask=027
        environment=TOKEN="%(ENV_SECRET)s"
        stopsignal=usr1
        stdout_logfile=%(here)s/%(process_num)d.out
        stderr_logfile=%(here)s/%(process_num)d.err
        [program:first]
        command=sleep 600
        priority=1
        [group:app]
        programs=mail
        [eventlistener:memmon]
        command=memmon
        """,
    )
    box.env.update(N="2", SECRET="hunter2")
    result = import_and_start(box, "supervisord.conf")
    assert "hunter2" not in result.stdout + result.stderr
    assert "note: [eventlistener:memmon]: left out" in result.stderr

    for number in (1, 2):
        report = json.loads(wait_for(lambda n=number: box.lines(f"app/{n}.out"))[0])
        arguments = [f"0{number}", "a  b", "%h", "$HOME"]
        assert report == [arguments, str(box / "app"), 0o27, f"mail_{number}", "hunter2"]
    status = box.status()
    assert status["first:0"]["uptime"] > status["mail:0"]["uptime"] + 0.9
    box.svctl("stop", "@app")
    assert box.stop() == 0
    assert box.lines("app/1.out")[1:] == ["stopped by SIGUSR1"]
    assert box.lines("app/2.err") == ["trouble"]


def test_startretries_counts_failed_starts_and_not_later_crashes(box):
    box.write(
        "supervisord.conf",
        """
        [program:broken]
        command=sh -c "echo >> tries; exit 78"
        startsecs=40
        startretries=1
        [program:crashing]
        command=sleep 600
        startretries=1
        """,
    )
    import_and_start(box, "supervisord.conf")
    for restarts in range(2):
        box.wait_status("crashing:0", lambda row: (row["uptime"] or 0) > 1.1)
        assert box.wait_state("crashing:0")["restarts"] == restarts
        box.svctl("signal", "KILL", "crashing")
        box.wait_status("crashing:0", lambda row, n=restarts: row["restarts"] > n)
    box.wait_state("broken:0", "fatal")
    assert len(box.lines("tries")) == 2


def test_a_procfile_runs_its_release_once_and_then_the_rest(box):
    box.write("app/.env", "GREETING='hello there'\n")
    box.write(
        "app/Procfile",
        """
        web: echo "$GREETING on $PORT" >> log && exec sleep 600
        release: sleep 0.2; echo released >> log
        """,
    )
    box.env.pop("PORT", None)
    import_and_start(box, "app/Procfile")
    wait_for(lambda: len(box.lines("app/log")) == 2)
    assert box.lines("app/log") == ["released", "hello there on 5000"]
    assert box.wait_state("release:0", "exited")["restarts"] == 0


def test_a_file_that_cannot_be_imported_gives_a_message_and_no_toml(box):
    result = box.svctl("import", box.write("a.conf", "[program:a]\nnumprocs=x"), expect=78)
    assert "a.conf: [program:a] numprocs: expected a whole number" in result.stderr
    assert result.stdout == ""
