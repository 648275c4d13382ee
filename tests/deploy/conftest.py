import pytest

from tests.deploy.support import Site


@pytest.fixture
def site(box):
    return Site(box)
