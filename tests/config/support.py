"""Loads configs, and imported ones, from text."""

import os
import textwrap

import pytest
from hypothesis import settings

from supervisord_lite.config.importers import convert
from supervisord_lite.config.load import from_text
from supervisord_lite.errors import ConfigError

PATH = "/srv/app/config.toml"
# FUZZ_EXAMPLES=20000 turns the property tests into a long, randomly seeded run.
_EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "0"))
quick = settings(max_examples=_EXAMPLES or 60, derandomize=not _EXAMPLES)


def config(source, **variables):
    return from_text(textwrap.dedent(source), PATH, variables)


def one_worker(lines):
    command = "" if lines.startswith("command") else 'command = "true"\n'
    return f"[workers.w]\n{command}{lines}\n"


def worker(lines="", **variables):
    return config(one_worker(lines), **variables).workers["w"]


def refusal(read, *arguments, **keywords):
    with pytest.raises(ConfigError) as caught:
        read(*arguments, **keywords)
    return str(caught.value)


def imported(path, **variables):
    """The config, as loaded from another folder, and the remarks as one text."""
    toml, remarks = convert(str(path))
    return from_text(toml, PATH, variables), "\n".join(remarks)
