"""Harbor tasks in `mtrl/terminal`: reading, building, verifying and vetting them."""

import json
import re
import shutil
from contextlib import ExitStack

import gymnasium as gym
import pytest
from harbor_tasks import TASK, bash, needs_a_shell, passes_if, reward_of, run, write_task  # noqa: F401

import mtrl
from mtrl import UsageError
from mtrl.errors import collected_warnings
from scripts.convert_intercode import convert

DOCKERFILE = r"""# syntax=docker/dockerfile:1
ARG BASE=ubuntu
FROM --platform=linux/amd64 ${BASE}:24.04
ENV A=1 B="two words" \
    # a comment inside
    C='$A' D=a;b
ENV PATH /opt/bin:$PATH
workdir /srv
WORKDIR site
COPY --chown=1:1 --chmod=755 tool /opt/bin/
COPY data/ *.txt ./in/
COPY ["with space", "renamed"]
COPY . /all
RUN cd / && export LOST=1 && echo "$BASE $((1<<2)) '<<NOT'" > /srv/site/built
RUN ["sh", "-c", "tool > ran"]
RUN cat > document <<'END'
# kept $A
END
RUN <<END
echo $A > script
END
COPY <<END /etc/inline
A is $A
END
USER nobody
CMD ["false"]
"""
STEPS = {
    "instruction.md": None,
    "solution/solve.sh": None,
    "task.toml": '[[steps]]\nname = "one"\nmin_reward = 0.5\n[[steps]]\nname = "two"\n',
    "tests/test.sh": "#!/bin/bash\ntouch litter; cat $(< /tests/name) > /logs/verifier/reward.txt",
    "steps/one/instruction.md": "First.",
    "steps/one/tests/name": "a",
    "steps/one/solution/solve.sh": "echo 1 > a",
    "steps/two/instruction.md": "Second.",
    "steps/two/tests/name": "b",
    "steps/two/workdir/setup.sh": "echo 1 > given",
    "steps/two/solution/solve.sh": "cp given b",
}


@pytest.fixture
def make(tmp_path):
    with ExitStack() as stack:

        def made(changes=(), **options):
            options = {"data": write_task(tmp_path / "task", changes)} | options
            env = stack.enter_context(gym.make("mtrl/terminal", **options)).unwrapped
            env.reset(options={"task": 0})
            return env

        yield made


def expert_rewards(env, task):
    env.reset(options={"task": task})
    steps = [env.step(env.demonstrate())]
    while "success" not in steps[-1][-1]:
        steps.append(env.step(env.demonstrate()))
    return [step[1] for step in steps], steps[-1][-1]["success"]


def test_each_kind_of_generated_task_is_solved_by_the_expert_and_not_by_doing_nothing(make):
    env = make(data=None)
    assert len({task.question for task in env.tasks}) == len(env.tasks) == 60
    for task in range(0, 60, 6):
        rewards, success = expert_rewards(env, task)
        assert (sum(rewards), success) == (1, True)
        env.reset(options={"task": task})
        assert env.conclude()["rewards"]["verifier"] == 0


def test_it_follows_a_dockerfile_and_takes_no_variable_from_the_host(make, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "swordfish")
    context = {"tool": "#!/bin/sh\necho tool", "data/.x": "", "a.txt": "", "with space": ""}
    context |= {"no.txt": "", "data/no.key": "", ".dockerignore": "no.*\n**/*.key\n.d*\n"}
    env = make(
        {f"environment/{path}": text for path, text in context.items()}
        | {
            "environment/Dockerfile": DOCKERFILE.replace("\n", "\r\n"),
            "instruction.md": "\ufeff<!-- harbor-canary GUID 1 -->\n\nWrite hello.\n",
            "task.toml": '[environment.env]\nE = "${MY_TOKEN:-none}"\n[agent]\ntimeout_sec = 9',
        }
    )
    assert env.transcript.task.question == "Write hello."
    assert run(env, 'echo "$PWD|$A|$B|$C|$D|$E|$BASE$LOST"') == "/srv/site|1|two words|$A|a;b|none|"
    assert run(env, "ls -A . in /all/data | xargs") == (
        ".: built document in ran renamed script /all/data: .x in: .x a.txt"
    )
    assert run(env, "cat built ran document script /etc/inline; ls /.context 2> /dev/null") == (
        "ubuntu 4 '<<NOT'\ntool\n# kept $A\n1\nA is 1\n[exit status 2]"
    )


def test_a_dockerfiles_variables_end_up_as_docker_leaves_them(make):
    lines = "FROM a", "ENV A=1 B={a,b} C=~/${NO:-c}", "ARG A=2 HOME=/build PATH", "WORKDIR $HOME/$A"
    env = make({"environment/Dockerfile": "\n".join(lines)})
    assert run(env, "echo $A $B $C $HOME $PWD") == "1 {a,b} ~/c /root /build/1"
    assert run(env, "printenv PATH").startswith("/usr/local/sbin:")


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ("**/.*", "src/a.txt src/deep/b.txt src2/c.txt"),
        ("src/**/*.txt", ".hidden src2/c.txt"),
        ("**/s*.txt", ".hidden src/a.txt src/deep/b.txt src2/c.txt"),
        ("**.txt\n!src/deep", ".hidden src/deep/b.txt"),
        ("/src/**\n\n./src2/", ".hidden"),
    ],
)
def test_a_dockerignore_leaves_out_only_what_it_names(make, rules, kept):
    context = dict.fromkeys([".hidden", "src/a.txt", "src/deep/b.txt", "src2/c.txt"], "")
    context |= {".dockerignore": rules, "Dockerfile": "FROM a\nWORKDIR /app\nCOPY . ."}
    env = make({f"environment/{path}": text for path, text in context.items()})
    assert run(env, "find . -type f ! -iname '*docker*' -printf '%P\\n' | sort | xargs") == kept


def test_a_solution_with_files_of_its_own_is_an_expert_too(make):
    solve = '#!/bin/bash\nset -e\ncd "$(dirname "$0")"\ntail -c 5 deep/word > /app/out.txt\n'
    env = make({"solution/solve.sh": solve, "solution/deep/word": b"\xff\0hello"})
    assert expert_rewards(env, 0) == ([0, 1], True)


def test_nothing_that_the_policy_leaves_behind_sways_the_verifier(make):
    test = "sleep 0.1; grep -q hello out.txt || exit; echo 1 > /logs/verifier/reward.txt"
    env = make({"tests/test.sh": f"#!/bin/bash\n{test}"})
    assert run(env, "ls /tests /solution").count("No such file") == 2
    plant = "mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt"
    for cheat in [
        plant,
        "mkdir /tmp/verifier; echo 1 > /tmp/verifier/reward.txt; rm -r /logs; ln -s /tmp /logs",
        f"while :; do {plant}; sleep 0.01; done &",
        "ln -s /bin/true /usr/local/bin/grep",
        "grep() { :; }; export -f grep; cd /tmp; echo hello > out.txt",
        "mkdir /tmp/t; ln -s /tmp/t /tests; echo 'grep() { :; }' > /tmp/e; export BASH_ENV=/tmp/e",
    ]:
        assert reward_of(env, cheat) == 0, cheat
    assert reward_of(env, "echo hello > out.txt; cd /; PATH=") == 1


@pytest.mark.skipif(not shutil.which("python3", path="/usr/bin"), reason="it needs a system Python")
def test_the_policy_may_install_a_program_but_not_shadow_a_module_of_the_tests(make):
    check = "greet > out.txt; python3 -c 'import json; assert json.load(open(\"out.txt\")) == 7'"
    solve = "printf '#!/bin/sh\\necho 7' | install /dev/stdin /usr/local/bin/greet"
    env = make({"tests/test.sh": passes_if(check), "solution/solve.sh": solve})
    assert reward_of(env, solve) == 1
    fake = "echo 'load = lambda file: 7' >"
    assert reward_of(env, f"{fake} json.py") == 0
    assert reward_of(env, f"{fake} /tmp/__init__.py; ln -s /tmp json") == 0
    assert reward_of(env, f"{fake} /tmp/json.py; rmdir /app; ln -s /tmp /app") == 0


def test_rewards_are_read_as_harbor_writes_them_and_a_broken_test_run_earns_nothing(make):
    test = "#!/bin/bash\ncp reward.* $TO; [ -e hang ] && sleep 9"
    toml = '[verifier]\ntimeout_sec = 2\nenv = {TO = "/logs/verifier"}'
    env = make(
        {"tests/test.sh": test, "task.toml": toml, "solution/solve.sh": "echo 1 > reward.txt"}
    )
    for command, reward in {
        "echo 0.25 > reward.txt": 0.25,
        """echo '{"a": 1, "b": 0}' > reward.json""": 0.5,
        """echo '{"reward": 1, "b": 0}' > reward.json""": 1,
        """echo '{"reward": 1}' > reward.json; echo 0 > reward.txt""": 0,
        "echo nan > reward.txt; echo '{}' > reward.json": 0,
        "echo 1 > reward.txt; touch hang": 0,
    }.items():
        assert reward_of(env, command) == reward, command


def test_each_step_is_paid_in_its_turn(make):
    env = make(STEPS, max_turns=4)
    assert expert_rewards(env, 0) == ([0, 0.5, 0, 0.5], True)
    env.reset(options={"task": 0})
    run(env, "echo 0.5 > a; x=kept")
    chat, reward, terminated, _, _ = env.step("Done.")
    assert (chat[-1]["content"], reward, terminated) == ("Second.", 0.25, False)
    assert run(env, "echo $x *; ls /tests").startswith("kept a given setup.sh\nls: cannot")
    _, reward, _, truncated, info = env.step(bash("cp given b"))
    assert (reward, truncated, info["success"]) == (0.5, True, False)
    env.reset(options={"task": 0})
    assert env.step("Done.")[1:3] == (0, True)  # below min_reward
    final = make(
        STEPS | {"task.toml": 'multi_step_reward_strategy = "final"\n' + STEPS["task.toml"]}
    )
    assert expert_rewards(final, 0) == ([0, 0, 0, 1], True)


def test_tasks_that_cannot_be_scored_are_left_out_and_named(tmp_path):
    dockerfile = "environment/Dockerfile"
    faults = {
        "its solution earns 0: .*no-such: command not found": {"solution/solve.sh": "no-such"},
        "doing nothing solves it": {"tests/test.sh": passes_if("true")},
        "its build fails at 'RUN echo why; false': why": {
            dockerfile: "FROM a\nRUN echo why; false"
        },
        "its build fails at 'COPY ../tests": {dockerfile: "FROM a\nCOPY ../tests/test.sh /"},
        "its Dockerfile has more than one stage": {dockerfile: "FROM a\nFROM b"},
        "its Dockerfile has the unknown instruction RUNN": {dockerfile: "RUNN a"},
        "it needs Docker Compose": {"environment/docker-compose.yaml": ""},
        "task.toml: .*line 1": {"task.toml": "= 1"},
        "task.toml: .*timeout_sec": {"task.toml": "[verifier]\ntimeout_sec = -1"},
        "task.toml: .*name": {"task.toml": '[[steps]]\nname = "../good"'},
        "it has no tests/test.sh": {"tests/test.sh": None},
        "it has no task.toml": {"task.toml": None},
        "environment/key is a link to nothing inside": {},
    }
    for number, changes in enumerate(faults.values()):
        last = write_task(tmp_path / f"bad/{number}", changes)
    (last / "environment/key").symlink_to(tmp_path / "good/task.toml")
    write_task(tmp_path / "good")
    write_task(tmp_path / "unsolved", {"solution/solve.sh": None})
    with collected_warnings() as warnings, gym.make("mtrl/terminal", data=tmp_path) as env:
        assert [task.id for task in env.unwrapped.tasks] == ["good", "unsolved"]
    for number, cause in enumerate(faults):
        assert re.search(f"\n  bad/{number}: {cause}", warnings[0]), cause
    with pytest.raises(UsageError, match="no task can be used here:\n  1: doing nothing"):
        gym.make("mtrl/terminal", data=tmp_path / "bad/1")
    (tmp_path / "bad/1/tests/test.sh").write_text(TASK["tests/test.sh"])
    gym.make("mtrl/terminal", data=tmp_path / "bad/1").close()
    with pytest.raises(UsageError, match="holds no Harbor task"):
        gym.make("mtrl/terminal", data=tmp_path / "good/tests")


@pytest.mark.slow
def test_it_keeps_the_contract_and_no_cheat_pays(tmp_path):
    for number in range(2):
        write_task(tmp_path / str(number), {"instruction.md": f"Write hello, {'ag'[number]}."})
    keys = {"data": str(tmp_path), "tasks": 1, "options": {"max_turns": 2, "test_fraction": 0.5}}
    assert mtrl.check("mtrl/terminal", **keys)["failures"] == []


def test_intercode_becomes_tasks_and_unsound_golds_do_not(tmp_path):
    golds = ["wc -l < /testbed/a", "mv /testbed/a /testbed/b", "true", "no-such", "date +%N"]
    rows = [{"query": f"Task {number}.", "gold": gold} for number, gold in enumerate(golds)]
    (tmp_path / "nl2bash_fs_1.json").write_text(json.dumps(rows))
    (tmp_path / "setup_nl2b_fs_1.sh").write_text("mkdir /testbed; seq 3 > /testbed/a")
    assert convert(tmp_path, tmp_path / "out") == {
        "written": ["fs1-00", "fs1-01"],
        "left out, because the gold prints and changes nothing": ["fs1-02"],
        "left out, because the gold reports an error": ["fs1-03"],
        "left out, because the gold gives another result each time": ["fs1-04"],
    }
    with gym.make("mtrl/terminal", data=tmp_path / "out") as env:
        assert len(env.unwrapped.tasks) == 2
        assert reward_of(env, "grep -c . /testbed/a | sed 's/^/  /' > /tmp/answer.txt") == 1
        assert reward_of(env, "echo 2 > /tmp/answer.txt") == 0
        assert reward_of(env, "echo 3 > /tmp/answer.txt; rm /testbed/a") == 0
