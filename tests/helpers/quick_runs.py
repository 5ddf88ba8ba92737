"""A fixture for the modules that test what surrounds a run, and not its choice of weights."""

from unittest.mock import patch

import pytest


@pytest.fixture(scope="module", autouse=True)
def no_fallback():
    """The check of the last weights against earlier ones takes longer than a small run does."""
    with patch("mtrl.training.fallback.find_fallback", return_value=None):
        yield
