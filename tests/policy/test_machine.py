import re
from pathlib import Path

from supervisord_lite.policy import instance, machine
from supervisord_lite.policy.machine import Phase

PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")


def test_the_architecture_page_shows_the_machine_as_it_is():
    assert re.findall(r"```mermaid\n(.*?)```", PAGE, re.DOTALL) == [machine.diagram()]


def test_the_architecture_page_states_the_fixed_deadlines():
    assert f"| `SPAWNING` | {instance.SPAWN_TIMEOUT:g} s |" in PAGE
    assert f"| `EXAMINING` | {instance.EXAMINATION_TIME:g} s |" in PAGE
    assert f"| `KILLING` | {instance.KILL_WAIT:g} s |" in PAGE


def test_the_architecture_page_lists_the_policys_modules():
    rows = re.findall(r"^\| (`.*?) \|", PAGE.partition("## Inside the policy")[2], re.MULTILINE)
    modules = {path.stem for path in Path(machine.__file__).parent.glob("*.py")}
    assert set(re.findall(r"\w+", " ".join(rows))) == modules - {"__init__", "effects", "machine"}


def test_users_see_eight_states():
    states = "waiting starting running stopping backoff stopped exited fatal"
    assert {phase.state for phase in Phase} == set(states.split())
