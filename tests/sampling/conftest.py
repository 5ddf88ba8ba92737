from unittest.mock import patch

import pytest


@pytest.fixture(scope="module", autouse=True)
def no_fallback():
    """The check that ends a run plays more episodes than these runs do, and has its own tests."""
    with patch("mtrl.training.fallback.find_fallback", return_value=None):
        yield
