import os
import sys
from pathlib import Path

import pytest
from nodes import in_a_private_network

from mtrl import UsageError
from mtrl.config.commands import ModelConfig
from mtrl.rollouts.environments import pool_of
from mtrl.rollouts.recipes import EnvRecipe
from mtrl.rollouts.remote import shipping

HERE = Path(__file__).parent


@pytest.mark.slow
def test_environments_on_ray_workers(tmp_path):
    pytest.importorskip("ray")
    in_a_private_network(HERE / "on_workers.py", tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("MTRL_TEST_NODES"), reason="MTRL_TEST_NODES is not set")
def test_ray_and_torchrun_on_two_nodes(tmp_path):
    in_a_private_network(HERE / "on_two_nodes.py", tmp_path)


def test_without_workers_ray_is_not_needed_and_with_them_its_absence_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("mtrl.rollouts.remote")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "ray", None)  # importing it now raises
    with pool_of("mtrl/long-quest", ModelConfig(), "train") as envs:
        assert envs.tasks
    with pytest.raises(UsageError, match="env_workers needs the extra 'ray'"):
        pool_of("mtrl/long-quest", ModelConfig(env_workers=2), "train")


@pytest.mark.parametrize("address", ["ray://head:10001", "head", "head:port", ""])
def test_an_address_is_a_host_and_a_port(address):
    with pytest.raises(UsageError, match="ray_address"):
        ModelConfig.parse({"env_workers": 2, "ray_address": address}, "train")


def test_files_arrive_with_their_modes_and_links_unless_they_are_there(tmp_path):
    (data := tmp_path / "tasks").mkdir()
    (data / "make").write_text("echo hello")
    (data / "make").chmod(0o775)
    (data / "build").symlink_to("make")
    package = shipping.package_of(
        EnvRecipe("mtrl/terminal", {"data": str(data)}, {}), with_files=True
    )
    assert shipping.unpacked(package).options == {"data": str(data)}

    (data / "make").write_text("another machine's file")
    copy = Path(shipping.unpacked(package).options["data"])
    assert (copy.name, (copy / "build").read_text()) == ("tasks", "echo hello")
    assert ((copy / "make").stat().st_mode & 0o777, (copy / "build").is_symlink()) == (0o775, True)


def test_files_that_are_too_large_to_send_must_be_there(tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "MOST_BYTES", 5)
    (corpus := tmp_path / "corpus.txt").write_text("Many passages.")
    recipe = EnvRecipe("mtrl/search-qa", {"corpus": str(corpus)}, {})
    package = shipping.package_of(recipe, with_files=True)
    assert shipping.unpacked(package) == recipe
    corpus.unlink()
    with pytest.raises(UsageError, match="too large to send"):
        shipping.unpacked(package)


def test_mtrl_and_the_users_modules_are_shipped_and_installed_ones_are_not():
    names = {Path(path).name for path in shipping.modules_to_ship()}
    assert {"mtrl", "nodes.py"} <= names
    assert not {"pytest", "numpy", "json", "os.py"} & names
