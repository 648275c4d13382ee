import pytest
import tomli
from jsonschema import Draft202012Validator

from supervisord_lite.config.load import json_schema
from tests.config.support import config, one_worker, refusal

VALIDATOR = Draft202012Validator(json_schema())


def test_the_schema_is_a_valid_schema():
    Draft202012Validator.check_schema(json_schema())


def test_the_schema_accepts_what_the_loader_accepts():
    source = """
        include = ["conf.d/*.toml"]
        daemon = {log_dir = "logs", http = "127.0.0.1:9000", shutdown_delay = "1m 30s"}
        alerts = {command = ["notify", 1], webhook = "https://localhost/hook"}
        jobs.url = "jobs.db"
        defaults = {heartbeat_timeout = "Off", backoff = {initial = 0.5, max = "60s"}}
        [workers."café"]
        command = "x"
        count = "${N:-2}"
        autostart = "no"
        restart = "${R:-never}"
        ready = "Notify"
        stop_signal = "sigterm"
        environment = {PORT = 8000, DEBUG = true}
        env_file = ".env"
        limits = {nofile = 4096, as = "1GB"}
        max_memory = "1.5 GB"
        probe = {tcp = "localhost:${SV_INSTANCE+80}", interval = "250ms"}
    """
    assert config(source).workers["café"].count == 2
    assert [error.message for error in VALIDATOR.iter_errors(tomli.loads(source))] == []


@pytest.mark.parametrize(
    "source",
    [
        *map(
            one_worker,
            [
                "cont = 1",
                "count = -1",
                'count = "many"',
                "command = []",
                'autostart = "maybe"',
                'restart = "sometimes"',
                'drain_timeout = "soon"',
                "heartbeat_timeout = 0",
                "max_memory = 512",
                'log_max_size = "big"',
                "backoff.factor = 0.5",
                "environment.A = []",
                "limits.files = 1",
                "permanent_exit_codes = [256]",
                "[daemon]\nport = 1",
                '[defaults]\ncommand = "x"',
            ],
        ),
        "[workers.a]",
        'workers.all.command = "x"',
        'workers."a:b".command = "x"',
    ],
)
def test_the_schema_refuses_what_the_loader_refuses(source):
    assert refusal(config, source)
    assert not VALIDATOR.is_valid(tomli.loads(source))
