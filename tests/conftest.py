import tempfile

import pytest
from hypothesis import settings

from tests.harness import Sandbox

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def box():
    # Not tmp_path: socket paths must be short, and workers of other users must get in.
    with tempfile.TemporaryDirectory(prefix="svl-") as folder:
        sandbox = Sandbox(folder)
        sandbox.folder.chmod(0o755)
        yield sandbox
        sandbox.close()
