"""The reference, links, commands and site. test_examples_and_docs.py runs the Python."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest
import yaml
from pages import DOCS, PAGES, PROSE, code_of
from scripted import ROOT, look_ahead_alone

import mtrl
from mtrl import envs, rewards, trainers
from mtrl.cli.flags import app, env_of, keys_of
from mtrl.registry import Bundle
from mtrl.trainers.credit.groups import Options
from mtrl.types import Episode, Turn
from scripts import write_reference

SHELL = "".join(code for page in PROSE for code in code_of(page, "sh")).replace("\\\n", "")
COMMANDS = re.findall(r"(?:^|-m )mtrl (.*)", SHELL, re.M)


@pytest.fixture(scope="module")
def reference():
    return write_reference.pages()


def test_the_reference_is_up_to_date(reference):
    stored = {page.name: page.read_text(encoding="utf-8") for page in DOCS.glob("reference/*")}
    stale = [name for name in stored | reference if stored.get(name) != reference.get(name)]
    assert stale == [], "run python scripts/write_reference.py"


def test_every_setting_and_reward_function_is_described(reference):
    lines = "".join(reference.values()).splitlines()
    assert [line for line in lines if write_reference.UNDESCRIBED in line] == []


def test_the_reference_names_every_flag_of_every_command(reference):
    text = "".join(reference.values())
    for command in (app[name] for name in app if not name.startswith("-")):
        for argument in command.assemble_argument_collection():
            if argument.show and argument.name.startswith("--") and "[" not in argument.name:
                setting = argument.name[2:].partition(".")[0].replace("-", "_")
                assert f"`{argument.name}`" in text or f"| `{setting}` |" in text


def test_the_public_interface_lists_every_public_name_and_command():
    table = (DOCS / "design.md").read_text(encoding="utf-8").split("\n## ")[1]
    names = [*mtrl.__all__, *envs.__all__, *rewards.__all__, *trainers.__all__]
    names += [name for name in app if not name.startswith("-")]
    assert [name for name in names if not re.search(rf"`(mtrl )?{name}`", table)] == []


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line[:40])
def test_a_command_on_a_page_has_valid_flags(line):
    words = shlex.split(line.replace("me/parcels", "mtrl/sql"), comments=True)
    _, given, _ = app.parse_args(words, exit_on_error=False)
    assert given.arguments.get("own_settings", {}) == {}
    if "env" in given.arguments:  # it raises for an unknown environment
        keys_of(env_of(*given.args), None, given.kwargs.get("flags"))


def test_the_rubric_on_the_rewards_page_is_valid():
    [code] = code_of(DOCS / "rewards.md", "yaml")
    rubric = Bundle.parse(yaml.safe_load(code), "rewards.md").rubric
    assert {part.per for part in rubric.values()} == {"turn", "outcome", "group"}


def test_the_picture_of_a_group_has_the_advantages_of_mt_grpo():
    def episode(turn_reward, outcome):
        turns = [Turn([], [], rewards={"call": turn_reward}, got_reply=True), Turn([], [])]
        return Episode("task", 0, turns=turns, outcome={"solved": outcome})

    group = [episode(0.3, 1), episode(0.3, 0), episode(0, 0), episode(0, 0)]
    picture = (DOCS / "figures" / "group.svg").read_text(encoding="utf-8").replace("−", "-")
    given = [
        f"{advantage:+.2f}"
        for turns in look_ahead_alone(group, Options(scale=False))
        for advantage in turns
    ]
    assert re.findall(r">([+-][\d.]+)<", picture) == given


def test_links_lead_to_files_and_headings():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / (file or page.name)
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_site_builds_strictly_with_every_page_and_nothing_from_other_hosts(tmp_path):
    pytest.importorskip("zensical")
    config = shutil.copy(ROOT / "zensical.toml", tmp_path)
    shutil.copytree(DOCS, tmp_path / "docs")
    build = [sys.executable, "-m", "zensical", "build", "--strict", "--config-file", config]
    done = subprocess.run(build, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    project = tomllib.loads((ROOT / "zensical.toml").read_text())["project"]
    listed = re.findall(r"[\w/-]+\.md", str(project["nav"]))
    assert sorted(listed) == sorted(p.relative_to(DOCS).as_posix() for p in DOCS.rglob("*.md"))
    built = [p.read_text("utf-8") for p in (tmp_path / project["site_dir"]).rglob("index.html")]
    assert len(built) == len(listed)
    assert re.findall(r'<(?:script|link|img)[^>]*="(?:https?:)?//[^"]*', "".join(built)) == []
