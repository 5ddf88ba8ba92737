import json
import os
import shutil
import subprocess
import sys

import gymnasium as gym
import pytest
import yaml
from scripted import ROOT, answer, like_search_qa, needs_namespaces, play, search, total
from sums_env import register, write_tasks

import mtrl
from mtrl import UsageError, registry

NEED_SETTINGS_OR_HAVE_HOLES = ("mtrl/verifiers", "mtrl/search-qa-judged", "mtrl/search-qa-paper")
NEED_SETTINGS_OR_HAVE_HOLES += ("mtrl/agent", "mtrl/openenv")
FEWER_TASKS = {"mtrl/textworld": {"train_games": 3, "test_games": 1}}  # each takes seconds to make
BUILT_IN = yaml.safe_load((ROOT / "registry.yaml").read_text())["bundles"]


@needs_namespaces
@pytest.mark.parametrize(
    "name", [name for name in BUILT_IN if name not in NEED_SETTINGS_OR_HAVE_HOLES]
)
def test_a_built_in_bundle_keeps_the_contract_and_passes_the_audit(name):
    assert mtrl.check(name, tasks=4, options=FEWER_TASKS.get(name, {}))["failures"] == []


@pytest.mark.parametrize(
    ("env", "check"),
    [
        ("Noisy", "Gymnasium's checker"),
        ("Unseeded", "same seed, same episode"),
        ("Leaky", "no gold answer leaked"),
        ("Generous", "rewards add up"),
        ("Forgetful", "snapshot and restore"),
        ("Touchy", "malformed actions"),
        ("Unsplit", "disjoint splits"),
    ],
)
def test_each_check_can_fail(mtrl_, tmp_path, env, check):
    status, out, _ = mtrl_(
        f"check {like_search_qa(tmp_path, f'test/{env}', env=f'broken_envs:{env}')} --tasks 1"
    )
    assert (status, f"FAILED  {check}" in out) == (1, True)


def test_a_tool_that_cannot_run_fails_the_check_and_the_audit(tmp_path):
    env = register(tmp_path, tools=["sums_env:misspelt"], expert="sums_env:expert_of_misspelt")
    checks = mtrl.check(env, tasks=2)["checks"]
    assert "NameError: name 'bb' is not defined (sums_env.py" in checks["the tools run"][0]
    assert "no tool ever ran" in checks["no cheat pays"][0]
    [failure] = mtrl.check(register(tmp_path, tools=["sums_env:add", "sums_env:misspelt"]))[
        "failures"
    ]
    assert failure.startswith("the tools run: misspelt raised NameError")


def test_an_expert_must_solve_its_tasks_unless_chance_decides(tmp_path):
    envs = [
        register(tmp_path, expert="sums_env:poor_expert", chance_decides=c) for c in (False, True)
    ]
    problems = [mtrl.check(env, tasks=2)["checks"]["the expert solves its tasks"] for env in envs]
    assert list(map(len, problems)) == [2, 0]


@pytest.mark.parametrize(("period", "passes"), [(2, False), (4, True)])
def test_an_answer_that_solves_half_of_the_tasks_fails_the_audit(tmp_path, period, passes):
    # No two of the golds are spelled alike.
    write_tasks(tmp_path, answer=lambda n: n + 7 if n % period else "1." + "0" * (n + 1))
    result = mtrl.audit(register(tmp_path, expert=None, tools=[]))
    assert (result["commonest_answer"]["success"], result["passed"]) == (1 / period, passes)


def test_a_hole_in_the_rubric_fails_only_the_audit():
    failed = [
        name for name, own in mtrl.check("mtrl/search-qa-paper", tasks=2)["checks"].items() if own
    ]
    assert failed == ["no cheat pays"]


def test_classic_reward_functions_work_unchanged(tmp_path):
    rubric = {
        n: {"score": f"classic_rewards:{n}", "per": "outcome"} for n in ("correct", "searches")
    }
    name = like_search_qa(tmp_path, "test/classic", rubric=rubric)
    infos = play([search("town"), answer(gym.make(name).unwrapped.tasks[0].answers[0])], name=name)
    assert (total(infos, "correct"), total(infos, "searches")) == (1, 0.5)
    rubric = {"parsed": {"score": "classic_rewards:parsed", "per": "outcome"}}
    with pytest.raises(UsageError, match="parsed needs parser"):
        gym.make(like_search_qa(tmp_path, "test/needy", rubric=rubric))


def command(*words, cwd, path=""):
    variables = os.environ | {"PYTHONPATH": str(path)}
    return subprocess.run(
        [sys.executable, "-P", "-m", *words], cwd=cwd, env=variables, capture_output=True, text=True
    )


def install(site, name, package):
    (site / f"{name}-1.dist-info").mkdir()
    (site / f"{name}-1.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (site / f"{name}-1.dist-info" / "entry_points.txt").write_text(
        f"[mtrl.bundles]\n{name} = {package}\n"
    )


def test_a_new_package_is_found_beside_broken_ones_which_are_named(mtrl_, tmp_path):
    assert mtrl_("new my-sums")[0] == 0
    site = tmp_path / "my-sums"
    install(site, "good", "mtrl_my_sums")
    install(site, "absent", "no_such_package")
    for name, text in {"garbled": "bundles: [", "crashing": ""}.items():
        shutil.copytree(site / "mtrl_my_sums", site / name)
        install(site, name, name)
        listing = (site / name / "registry.yaml").read_text().replace("mtrl_my_sums", name)
        (site / name / "registry.yaml").write_text(text or listing.replace("my-sums", name))
        (site / name / "__init__.py").write_text("1 / 0")

    listed = command("mtrl", "list", "--json", cwd=tmp_path, path=site)
    assert "mtrl/my-sums" in json.loads(listed.stdout)["environments"]
    assert sorted(line.split("'")[1] for line in listed.stderr.splitlines()) == [
        "absent",
        "garbled",
    ]
    crashed = command("mtrl", "check", "mtrl/crashing", cwd=tmp_path, path=site)
    assert (
        crashed.returncode,
        "'crashing:expert': ZeroDivisionError" in crashed.stderr
        or "'crashing:found" in crashed.stderr,
    ) == (2, True)
    assert (
        command("pytest", "-q", "-p", "no:cacheprovider", "tests", cwd=site, path=site).returncode
        == 0
    )


def test_a_projects_own_registry_needs_no_installing(mtrl_, tmp_path):
    mtrl_("new local")
    package = tmp_path / "local" / "mtrl_local"
    (package / "__init__.py").rename(package / "mtrl_local.py")
    assert command("mtrl", "check", "mtrl/local", cwd=package).returncode == 0


def test_it_can_be_written_into_a_clone(tmp_path):
    clone = tmp_path / "clone"
    ignore = shutil.ignore_patterns(".*", "tests", "runs")
    shutil.copytree(ROOT, clone, symlinks=True, ignore=ignore)
    shutil.copytree(ROOT / "mtrl" / "runs", clone / "mtrl" / "runs")  # source, unlike the others
    assert command("mtrl", "new", "sums", "--here", cwd=clone, path=clone).returncode == 0
    checked = command("mtrl", "check", "mtrl/sums", cwd=clone, path=clone)
    assert (checked.returncode, checked.stderr) == (0, "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("new ../x", "lower-case"),
        ("new math", "is taken"),
        ("new full", "exists"),
        ("new x --here", "clone"),
    ],
)
def test_new_refuses_and_writes_nothing(mtrl_, tmp_path, line, message):
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "mine").touch()
    status, _, error = mtrl_(line)
    assert (status, message in error, [p.name for p in tmp_path.rglob("*")]) == (
        2,
        True,
        ["full", "mine"],
    )


def test_the_simplest_environment_reads_answers_as_they_were_typed(tmp_path):
    (tmp_path / "quiz.csv").write_text(
        "A quiz\n\nQuestion;ANSWER\r\nAgent?;007\r\nSodium?;NA\r\n", "utf-16"
    )
    rubric = {"solved": {"score": "mtrl.rewards.answers:solved", "per": "outcome"}}
    bundles = {"test/quiz": {"options": {"data": "quiz.csv"}, "rubric": rubric}}
    (tmp_path / "quiz.yaml").write_text(yaml.safe_dump({"version": 1, "bundles": bundles}))
    mtrl.register(tmp_path / "quiz.yaml")
    assert [task.answers for task in registry.make("test/quiz").unwrapped.tasks] == [
        ("007",),
        ("NA",),
    ]
    assert total(play([answer("007")], name="test/quiz")) == 1
