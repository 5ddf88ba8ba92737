"""What is read back from a run's episodes."""

from mtrl.runs.episodes import best_episodes, episode_record
from mtrl.runs.folder import EPISODES, RunFolder
from mtrl.types import Episode, Turn


def test_a_task_has_one_best_episode_however_long_its_opening_is(tmp_path):
    def solved(opening, reply, reward):
        messages = [{"role": "user", "content": text} for text in opening]
        messages.append({"role": "assistant", "content": reply})
        turns = [Turn([1], [2], text=reply)]
        return Episode("0", 0, turns=turns, messages=messages, outcome={"o": reward}, success=True)

    episodes = [
        solved(["Go."], "Slowly.", 0.5),
        solved(["Go."], "Fast.", 1),
        solved(["Rules.", "A map.", "Left?"], "Left.", 1),
        solved(["Rules.", "A map.", "Right?"], "Right.", 1),
    ]
    run = RunFolder(tmp_path)
    run.write_config({})
    run.append(EPISODES, [episode_record(episode, "train", 1) for episode in episodes])
    assert [e.turns[0].text for e in best_episodes(tmp_path)] == ["Fast.", "Left.", "Right."]
