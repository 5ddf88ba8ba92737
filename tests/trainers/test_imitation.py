"""Beside RL, the policy imitates: where a whole group fails, and after a warm-up."""

import json
import re

import pytest
import torch
from coin_env import Coin
from scripted import answer
from tiny_models import load
from training import algorithm_for, log_of

import mtrl
from mtrl.chat.actions import call_text
from mtrl.config.commands import TrainConfig
from mtrl.envs import ChatEnv, KeepLastTurns, Task, ToolError
from mtrl.errors import NoDemonstrator, log_once
from mtrl.rollouts.demonstrations import Demonstrations, demonstration
from mtrl.rollouts.imitation import Imitation
from mtrl.rollouts.pool import EnvPool
from mtrl.runs.episodes import read_episodes
from mtrl.runs.folder import RunFolder
from mtrl.trainers.algorithms.sft import SFT
from mtrl.types import Episode, Turn

QUICK = {"warmup": 0, "lora_rank": 0, "max_turn_tokens": 32, "eval_episodes": 4, "steps": 1}
PICK = call_text("pick", {"side": "edge"})


class OnItsEdge(Coin):
    """The warmed-up model never says edge, so its rewards tell it nothing."""

    def load_tasks(self):
        return [Task(str(n), f"Toss {n}?", ("edge",)) for n in range(50)]

    def demonstrate(self):
        return answer("edge") if self.transcript.steps else PICK


class OnlyAnswers(OnItsEdge):
    def demonstrate(self):
        return answer("edge")


class Mistaken(OnItsEdge):
    def demonstrate(self):
        return answer("rim") if self.transcript.steps else PICK


class Unshown(OnItsEdge):
    demonstrate = ChatEnv.demonstrate


class Patchy(OnItsEdge):
    def demonstrate(self):
        if int(self.transcript.task.id) % 3 == 0:
            raise NoDemonstrator("it has no solution")
        if int(self.transcript.task.id) % 3 == 1:
            raise KeyError("a fault of the expert's")
        return super().demonstrate()


def shown_in(run):
    """The demonstrations, by their tasks."""
    episodes = read_episodes(RunFolder(run), "train")
    return {episode.task_id: episode.demonstration for episode in episodes if episode.demonstration}


def test_the_gradient_is_the_supervised_one_and_a_small_batch_takes_a_shorter_step(tiny):
    policy, seen = load(tiny, lora_rank=0), []
    keys = {"sft_learning_rate": 1e-3, "sft_batch_size": 4, "max_grad_norm": 1e9}
    sft, weights = algorithm_for(policy, trainer="sft", **keys), policy.trainable.values()

    def record(optimizer, *_):
        seen.append((optimizer.param_groups[0]["lr"], [w.grad.clone() for w in weights]))

    def logprobs(ids, places):
        ids = torch.tensor(ids)
        every = policy.model(ids[None]).logits[0].log_softmax(1)
        return every[[place - 1 for place in places], ids[places]]

    expected = torch.cat([logprobs([5, 6, 11, 12, 13, 14], [2, 3, 5]), logprobs([7, 8], [1])])
    gradients = torch.autograd.grad(-expected.mean(), list(weights))
    sft.learner.optimizer.register_step_pre_hook(record)
    turns = [Turn([5, 6], [11, 12]), Turn([13], [14]), Turn([7], [8], new_context=True)]
    metrics = sft.imitate_turns([turns], share=0.5, step=0)
    [(rate, found)] = seen
    assert rate == pytest.approx(1e-3 * 0.5 / 4)
    assert metrics["imitation_loss"] == pytest.approx(-expected.mean().item(), rel=1e-5)
    torch.testing.assert_close(found, list(gradients), atol=1e-5, rtol=1e-4)


def test_an_experts_turn_that_overruns_the_context_is_not_imitated(tiny):
    sft = algorithm_for(load(tiny), trainer="sft", max_context_tokens=40, sft_batch_size=1)
    fits, overruns = Turn([5] * 30, [11, 12]), Turn([13], [14] * 8)
    too_long = [Turn([5] * 39, [11, 12])]
    metrics = sft.imitate_turns([too_long, [fits, overruns]], share=1, step=0)
    assert (metrics["imitated_demos"], metrics["imitated_tokens"]) == (1, 2)
    assert sft.imitate_turns([too_long], share=1, step=1) == {}


@pytest.mark.parametrize("warmup", [0, 2])
def test_a_resumed_run_equals_an_unbroken_one(warmed, tmp_path, warmup):
    keys = QUICK | {"model": warmed, "tasks_per_step": 2, "resume": True, "warmup": warmup}
    results = [
        mtrl.train(OnItsEdge, out=tmp_path / name, **keys | {"steps": steps})
        for name, steps in (("whole", 3), ("broken", 1), ("broken", 3))
    ]
    assert results[0]["imitated"] == results[2]["imitated"]
    assert results[0]["imitated"]["groups"] == 6
    whole, broken = (tmp_path / name / "model/model.safetensors" for name in ("whole", "broken"))
    assert whole.read_bytes() == broken.read_bytes()


def test_by_default_it_learns_what_no_episode_found_and_says_so(warmed, tmp_path):
    keys = QUICK | {"steps": 14, "sft_learning_rate": 3e-3, "tasks_per_step": 4}
    result = mtrl.train(OnItsEdge, model=warmed, out=tmp_path, **keys)
    assert (result["scores"]["base"]["success"], result["scores"]["final"]["success"]) == (0, 1)
    steps = log_of(tmp_path, "metrics.jsonl", "train")
    assert (steps[0]["imitated_groups"], steps[0]["tokens_without_signal"]) == (4, 0)
    for name in ("groups", "tokens"):
        assert result["imitated"][name] == sum(step.get(f"imitated_{name}", 0) for step in steps)
    groups = {}
    for record in log_of(tmp_path, "episodes.jsonl", "train"):
        groups.setdefault((record["step"], record["group"]), []).append(record)
    solved = [any(record["success"] for record in group) for group in groups.values()]
    shown = [sum(bool(record["demonstration"]) for record in group) for group in groups.values()]
    assert shown == [int(not was_solved) for was_solved in solved]
    assert any(solved)


@pytest.mark.parametrize(
    ("env", "keys"),
    [
        (OnItsEdge, {"imitation": 0}),
        (OnItsEdge, {"trainer": "grpo"}),
        (OnItsEdge, {"trainer": "mt-grpo-paper"}),
        (OnlyAnswers, {}),
        (Mistaken, {}),
        (Unshown, {}),
    ],
)
def test_nothing_is_imitated(warmed, tmp_path, env, keys):
    result = mtrl.train(env, model=warmed, out=tmp_path, tasks_per_step=2, **QUICK, **keys)
    assert result["imitated"] == {"groups": 0, "tokens": 0}
    assert log_of(tmp_path, "metrics.jsonl", "train")[0]["success"] == 0


def test_a_task_that_the_expert_cannot_do_goes_without(warmed, tmp_path):
    mtrl.train(Patchy, model=warmed, out=tmp_path, **QUICK)
    played = {episode.task_id for episode in read_episodes(RunFolder(tmp_path), "train")}
    assert shown_in(tmp_path).keys() == {task for task in played if int(task) % 3 == 2} != set()


def test_max_demos_limits_the_tasks_that_are_ever_shown(warmed, tmp_path):
    keys = QUICK | {"tasks_per_step": 40, "group_size": 2, "max_demos": 3, "trainer": "grpo"}
    mtrl.train(OnItsEdge, model=warmed, out=tmp_path, imitation=1, **keys)
    assert len(shown_in(tmp_path)) == 3


def test_every_context_of_a_long_episode_is_shown(warmed, tmp_path):
    class Longer(OnItsEdge):
        def demonstrate(self):
            return answer("edge") if len(self.transcript.steps) == 2 else PICK

    def make(**options):
        return KeepLastTurns(Longer(**options), 1)

    mtrl.train(make, model=warmed, out=tmp_path, tasks_per_step=1, **QUICK)
    [turns] = shown_in(tmp_path).values()
    assert [turn.text for turn in turns] == [PICK, PICK, answer("edge")]
    assert turns[-1].new_context


class Refuses(OnItsEdge):
    def tools(self):
        def pick(side: str) -> str:
            if side != "edge":
                raise ToolError("not that side")
            return "ok"

        return [pick]


class Recovers(Refuses):
    def demonstrate(self):
        return answer("edge") if any(s.tool_ran for s in self.transcript.steps) else PICK


def test_the_expert_shows_how_to_go_on_from_the_models_failed_call(warmed, tmp_path):
    mtrl.train(Recovers, model=warmed, out=tmp_path, tasks_per_step=1, **QUICK)
    [(first, failed, *recovery)] = shown_in(tmp_path).values()
    assert [turn.text for turn in (first, *recovery)] == [PICK, PICK, answer("edge")]
    assert failed.text in {e.turns[0].text for e in read_episodes(RunFolder(tmp_path), "train")}
    assert [turn.copied for turn in (first, failed, *recovery)] == [False, True, False, False]
    assert failed.new_context and failed.prompt_ids == first.prompt_ids


def test_an_expert_that_would_then_only_answer_shows_its_own_episode(warmed, tmp_path):
    mtrl.train(Refuses, model=warmed, out=tmp_path, tasks_per_step=1, **QUICK)
    [turns] = shown_in(tmp_path).values()
    assert [turn.text for turn in turns] == [PICK, answer("edge")]


@pytest.mark.parametrize("imitation", [0, 1])
def test_a_group_learns_from_its_demonstration_in_place_of_its_rewards(warmed, tmp_path, imitation):
    keys = QUICK | {"tasks_per_step": 4, "imitation": imitation, "length_cost": 0.01}
    mtrl.train(OnItsEdge, model=warmed, out=tmp_path, temperature=1.5, **keys)
    [step] = log_of(tmp_path, "metrics.jsonl", "train")
    assert bool(step["trained_tokens"]) != bool(imitation) == bool(step.get("imitated_groups"))


@pytest.fixture
def demos(tmp_path):
    def chat(n):
        said = [("user", f"Toss {n}?"), ("assistant", answer(f"edge {n}"))]
        return json.dumps({"messages": [{"role": r, "content": text} for r, text in said]})

    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(chat, range(0, 50, 2))))
    return path


def test_a_file_of_chats_stands_in_for_the_expert(warmed, demos, tmp_path):
    mtrl.train(OnItsEdge, model=warmed, out=(run := tmp_path / "run"), demos=demos, **QUICK)
    played = {episode.task_id for episode in read_episodes(RunFolder(run), "train")}
    decode = load(f"{warmed}/model").renderer.decode
    said = {task: decode(turn.ids[:-1]) for task, [turn] in shown_in(run).items()}
    assert said == {task: answer(f"edge {task}") for task in played if int(task) % 2 == 0} != {}


@pytest.fixture
def imitated(warmed, tmp_path, monkeypatch):
    """It trains, and returns the numbers of the tasks that each step imitated.

    The warm-up hardly moves the model, and so it goes on failing where it must say edge.
    """
    decode, imitate_turns, steps = load(f"{warmed}/model").renderer.decode, SFT.imitate_turns, []

    def record(self, demonstrations, *others):
        prompts = (decode(turns[0].prompt_ids) for turns in demonstrations)
        steps.append([int(re.findall(r"Toss (\d+)", prompt)[0]) for prompt in prompts])
        return imitate_turns(self, demonstrations, *others)

    def train(env, **keys):
        keys = QUICK | {"warmup": 2, "sft_learning_rate": 1e-9, "tasks_per_step": 2} | keys
        mtrl.train(env, model=warmed, out=tmp_path / "run", **keys)
        return steps

    monkeypatch.setattr(SFT, "imitate_turns", record)
    return train


def test_the_warmup_goes_on_with_the_demonstrations_that_come_next(imitated, tmp_path):
    steps = imitated(OnItsEdge, steps=2)
    coming = Demonstrations(OnItsEdge(split="train"), (), None, seed=0).take(2, 16)
    expected = [int(re.findall(r"Toss (\d+)", str(chat))[0]) for chat in coming]
    assert [task for step in steps for task in step[2:]] == expected
    logged = log_of(tmp_path / "run", "metrics.jsonl", "train")
    assert [(step["imitated_groups"], step["imitated_demos"]) for step in logged] == [(2, 10)] * 2


def test_in_a_mixture_the_warmup_goes_on_in_each_environment(warmed, tmp_path, monkeypatch):
    class Asks(OnItsEdge):
        def load_tasks(self):
            return [Task(str(n), f"Flip {n}?", ("edge",)) for n in range(30)]

    decode, seen = load(f"{warmed}/model").renderer.decode, []

    def record(_, demonstrations, *others):
        seen.extend(re.findall("Toss|Flip", decode(t[0].prompt_ids))[-1] for t in demonstrations)
        return {}

    monkeypatch.setattr(SFT, "imitate_turns", record)
    keys = QUICK | {"warmup": 2, "sft_learning_rate": 1e-9, "tasks_per_step": 2}
    mtrl.register("shown/toss", env=OnItsEdge)
    mtrl.register("shown/flip", env=Asks)
    mtrl.train(["shown/toss", "shown/flip"], model=warmed, out=tmp_path, **keys)
    assert sorted(seen[2:]) == ["Flip"] * 4 + ["Toss"] * 4


def test_a_model_without_a_warmup_imitates_only_for_its_failed_groups(imitated):
    assert list(map(len, imitated(OnItsEdge, warmup=0))) == [2]


@pytest.mark.parametrize("env", [Mistaken, OnlyAnswers])
def test_an_expert_that_errs_or_only_answers_is_not_imitated_after_the_warmup(imitated, env):
    assert imitated(env) == [[]]


@pytest.mark.parametrize(("failures", "further"), [(0, 0), (1, 4), (2, 8), (3, 8)])
def test_imitation_fades_with_the_failures(failures, further):
    config = TrainConfig(warmup=2, tasks_per_step=2, group_size=4)
    envs, demos = EnvPool(OnItsEdge, 1), Demonstrations(OnItsEdge(), (), None, seed=0)
    batch = [Episode("", 0, success=number >= failures) for number in range(8)]
    batch.append(Episode("", 0, failure="the environment crashed"))
    assert len(Imitation(config, demos, envs, None, None).further_tasks(0, batch)) == further


def test_a_few_demonstrations_are_seen_four_times_and_no_others_at_all(imitated, tmp_path):
    steps = imitated(OnItsEdge, max_demos=3, steps=3)
    logged = log_of(tmp_path / "run", "metrics.jsonl", "train")
    own = [step.get("imitated_groups", 0) for step in logged]
    assert [len(step) - count for step, count in zip(steps, own, strict=True)] == [8, 2, 0]
    assert len({task for step in steps for task in step}) == 3


def test_the_warmup_goes_on_through_a_file_of_chats(imitated, demos):
    [step] = imitated(Unshown, demos=demos)
    assert len(set(step[-8:])) == 8
    assert all(task % 2 == 0 for task in step)


def test_tasks_that_are_kept_for_validation_are_never_imitated(imitated):
    keys = {"tasks_per_step": 12, "steps": 2, "validate_every": 2, "sft_batch_size": 16}
    steps = imitated(OnItsEdge, **keys)
    seen = {task for step in steps for task in step}
    assert len(seen) == len(OnItsEdge(split="train").tasks) - QUICK["eval_episodes"]


def test_a_comparison_gives_no_side_the_expert_unasked(warmed, tmp_path):
    keys = QUICK | {"seeds": 1, "rates": 1, "scorings": 1, "workers": 1, "tasks_per_step": 1}
    mtrl.compare(OnItsEdge, trainers="mt-grpo,grpo+imitation=1", model=warmed, out=tmp_path, **keys)
    unfinished = next(tmp_path.glob("runs/mt-grpo*")) / "result.json"
    unfinished.unlink()
    mtrl.compare(OnItsEdge, out=tmp_path, resume=True)
    assert unfinished.exists()
    runs = [path.parent for path in tmp_path.rglob("episodes.jsonl") if shown_in(path.parent)]
    assert ["imitation" in str(run.relative_to(tmp_path)) for run in runs] == [True]


def test_a_weight_that_cannot_apply_gets_a_note(warmed, tmp_path, caplog):
    log_once.cache_clear()
    mtrl.train(Unshown, model=warmed, out=tmp_path, tasks_per_step=1, imitation=1, **QUICK)
    assert "imitation has no effect, because Unshown has no expert" in caplog.text


def test_an_episode_that_the_expert_gives_up_is_ended():
    ended = []

    class Holds(Unshown):
        def on_end(self):
            ended.append(self.transcript.task.id)

    with pytest.raises(NoDemonstrator):
        demonstration(Holds(), 3)
    assert ended == ["3"]


def test_demonstrations_that_share_a_context_come_together():
    class Sharing(Task):
        shared_context = property(lambda task: str(int(task.id) % 6))

    class Shared(OnItsEdge):
        def load_tasks(self):
            return [Sharing(str(n), f"Toss {n}?") for n in range(48)]

    demos = Demonstrations(Shared(split="all"), (), None, seed=0)
    tasks = [task for _, task in demos.tasks_at(0, 48)]
    assert sorted(tasks) == list(range(48))
    assert all(len({task % 6 for task in tasks[n : n + 8]}) == 1 for n in range(0, 48, 8))
