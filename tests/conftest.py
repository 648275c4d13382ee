import signal
import tempfile

import pytest
from hypothesis import settings

from tests.harness import Sandbox

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's `&` makes SIGINT ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def box():
    # Not tmp_path: socket paths must be short, and workers of other users must get in.
    with tempfile.TemporaryDirectory(prefix="svl-") as folder:
        sandbox = Sandbox(folder)
        sandbox.folder.chmod(0o755)
        yield sandbox
        sandbox.close()
