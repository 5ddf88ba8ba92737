import os
from pathlib import Path

import pytest
from nodes import in_a_private_network

HERE = Path(__file__).parent


@pytest.mark.slow
def test_environments_on_ray_workers(tmp_path):
    pytest.importorskip("ray")
    in_a_private_network(HERE / "on_workers.py", tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("MTRL_TEST_NODES"), reason="MTRL_TEST_NODES is not set")
def test_ray_and_torchrun_on_two_nodes(tmp_path):
    in_a_private_network(HERE / "on_two_nodes.py", tmp_path)
