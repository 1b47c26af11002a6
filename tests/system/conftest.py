import pytest

from support.namespace import open_namespace


@pytest.fixture
def namespace(tmp_path):
    with open_namespace(tmp_path) as opened_namespace:
        yield opened_namespace
