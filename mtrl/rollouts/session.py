"""One episode, from its first message to its outcome."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from math import inf
from time import monotonic

from mtrl.errors import Crash, EnvFailure, NoDemonstrator, NotReplayable, UsageError
from mtrl.files.journal import Journal
from mtrl.redaction import scrubbed
from mtrl.rollouts.actors import Actor, Reply
from mtrl.rollouts.episode_request import EpisodeRequest, Snapshot
from mtrl.rollouts.host import EnvStep, EpisodeHost, Observation, Outcome, WorkerLost
from mtrl.rollouts.judging import Rollout
from mtrl.rollouts.limits import EpisodeUsage, Limits, TokenBudget
from mtrl.rollouts.role_chat import Chat
from mtrl.sampling.scheduler import Pending
from mtrl.sampling.servers.client import ServerStopped
from mtrl.text import shorten
from mtrl.types import ENVIRONMENT, Ending, Episode, Message, Step, Transcript, Turn, copied

LEAST_SECONDS_FOR_A_CALL = 5.0
_QUESTION_CHARS = 300


async def rollout(session: "Session", host: EpisodeHost) -> None:
    """Sample, step, repeat. Every episode that mtrl plays goes through here."""
    try:
        if session.recall_its_ending():
            return
        await session.begin(host)
        while (action := await session.act()) is not None:
            step = await host.step(action, session.training_step, session.seconds_for_a_call)
            session.record(step)
            if step.ending == "terminated":
                break
        session.finish(await host.conclude())
    except ServerStopped:
        raise
    except NoDemonstrator:
        if not session.start.is_the_experts:  # which may lack a solution for some tasks
            raise
    except EnvFailure as failure:
        if session.start_over(failure):
            await rollout(session, host)
        else:
            session.fail(failure)


@dataclass
class CurrentStep:
    """What changes under an episode that outlasts a training step."""

    actors: Mapping[str, Actor] = field(default_factory=dict)
    number: int | None = None

    def actor(self, role: str) -> Actor:
        return self.actors[role] if len(self.actors) > 1 else next(iter(self.actors.values()))


class Session:
    """The only writer of an episode's turns. It keeps the limits and the journal."""

    def __init__(self, start: EpisodeRequest, limits: Limits, step: CurrentStep):
        self.start, self._step, self._first_seed = start, step, deepcopy(start.seed)
        self._limits = limits.with_own(start.env.limits).for_group(start.env_seed)
        self._task = start.env.env.tasks[start.task]
        self._clear()

    def _clear(self) -> None:
        self._spent = EpisodeUsage()
        self._chats: dict[str, Chat] = {}
        self._observed: dict[str, list[Message]] = {}  # each role's latest chat
        self._steps: list[Step] = []
        self._ending: Ending | None = None
        self._opening = 0  # the number of its opening messages
        self._bootstraps = True
        self._resume: Pending[None] | None = None
        self.snapshots: list[Snapshot] = []
        self.played: Rollout | None = None
        """The whole episode or its latest segment, until the caller takes it."""
        self.last: Rollout | None = None
        """Its last segment, once it has ended."""
        self.segments_emitted, self.has_ended, self.has_failed = 0, False, False

    def recall_its_ending(self) -> bool:
        """An episode that had ended before a resume is not played again, unless it is a trunk."""
        start = self.start
        self._journal = journal = Journal(start.journal) if start.journal else None
        if journal and (ending := journal.ending) and not start.keeps_snapshots:
            self.last = Rollout.from_json(ending, self._task, start.seed)
            self.segments_emitted, self.has_ended = ending["segments"], True
            self.played = self.last if self.segments_emitted > start.segments_emitted else None
            return True
        if start.segments_emitted and not (journal and journal.next_kind):
            raise NotReplayable("its journal is gone")
        return False

    def start_over(self, failure: EnvFailure) -> bool:
        """If its state is lost, drop the journal; but not once a segment has been trained on."""
        journal = self.start.journal
        is_stale = isinstance(failure, NotReplayable) and journal and journal.exists()
        is_lost = isinstance(failure, WorkerLost) and not self.segments_emitted
        if self.start.segments_emitted or not (is_stale or is_lost):
            return False
        if journal:
            journal.unlink(missing_ok=True)
        self.release()
        self.start = replace(self.start, seed=deepcopy(self._first_seed))
        self._clear()
        return True

    async def begin(self, host: EpisodeHost) -> None:
        start, self._host = self.start, host
        self._clock = self._now()
        self.training_step = self._step.number
        """The one whose reward weights score the latest turn."""
        terms = self.training_step, self.seconds_for_a_call, self._journal
        is_served = any(actor.is_a_chat_api for actor in self._step.actors.values())
        observation = await host.reset(start.task, start.env_seed, *terms, is_served)
        self._opening = max(2, len(observation.new))
        if snapshot := start.snapshot:
            await host.restore(snapshot.env)
            observation, self._spent = snapshot.observation, replace(snapshot.spent)
            for role, trunks_chat in snapshot.chats.items():
                chat = self._chats[role] = trunks_chat.copy()
                chat.seed = start.seed if role == observation.role else start.seed.spawn(1)[0]
                chat.episode.member, chat.episode.trunk = start.member, snapshot.member
                chat.episode.turns = [replace(turn, copied=True) for turn in chat.episode.turns]
        self._observe(observation)

    async def act(self) -> str | Message | None:
        """The turn that answers the latest observation; or None, if a limit ends the episode."""
        observation = self._observation
        role = self._role = observation.role
        chat, messages = self._chat_of(role), self._observed[role]
        if not chat.episode.messages:
            chat.episode.messages = messages
            chat.episode.given_turns = sum(message["role"] == "assistant" for message in messages)
        had_tools, chat.request = chat.tools, observation.request
        chat.tools = had_tools if observation.tools is None else observation.tools
        turn = chat.episode.next_turn = self._step.actor(role).prompt(chat, messages)
        held = len(turn.prompt_ids) + (0 if turn.new_context else chat.context_tokens)
        room = self._room = self._limits.room(self._spent, held)
        self._ending = self._ending or self._limits.exceeded(self._spent, room)
        if self._ending:
            return None
        if self._limits.segment and self._unflushed_turns() >= self._limits.segment:
            await self._pause()
            if not turn.new_context:  # each segment has a random stream of its own
                [chat.seed] = chat.seed.spawn(1)
        if self.start.keeps_snapshots and self._spent.sampled:
            await self._keep_a_snapshot()
        if self._is_replaying and not (self._journal and self._journal.next_kind):
            raise NotReplayable("its journal ends too soon")

        chat.messages = messages
        turn.order = sum(len(c.episode.turns) for c in self._chats.values()) if role else None
        if chat.request:
            self._note_the_request(chat, turn)
            turn.tools = chat.tools if chat.tools != had_tools or not chat.episode.turns else None
            most = min(room.tokens["turn_tokens"], chat.request["max_tokens"] or inf)
            room.stop, room.tokens["turn_tokens"] = chat.request["stop"], int(most)
        reply = await self._write(chat, turn, room)
        self._spent.read += reply.read
        self._spent.sampled += reply.written
        if reply.action is None:
            self._ending = "context_tokens"
            return None
        chat.episode.turns.append(turn)
        chat.episode.next_turn = None
        if self._limits.segment:  # a replayed turn too is scored by the weights of its own step
            self.training_step = turn.version
        is_cut = turn.stop == "token_limit"  # which the environment must not take for an answer
        return _completion(turn, reply, held) if chat.request or is_cut else reply.action

    def record(self, step: EnvStep) -> None:
        chat, spent = self._chats[self._role], self._spent
        episode, turn = chat.episode, chat.episode.turns[-1]
        taken = step.observation.steps[:1]  # the rest are a partner's
        chat.steps.append(len(self._steps) + 1 if taken else None)
        messages = self._observe(step.observation)
        episode.messages = messages if step.added is None else episode.messages + step.added
        turn.rewards, turn.invalid = step.rewards, step.invalid
        turn.raised = [name for name in step.errors if name in turn.rewards]
        turn.got_reply = messages[-1]["role"] != "assistant"
        results = taken[0].results if taken else ()
        turn.malformed = bool(taken) and taken[0].malformed
        turn.tool_calls = [(r.call.name, r.exception) for r in results if r.ok or r.exception]
        if chat.request and step.added:
            chat.note_the_reply(step.added[0])
        for each in self._chats.values():
            each.episode.errors = step.errors | each.episode.errors
        chat.place_rewards(step.turn_rewards)
        spent.calls += len(results)
        spent.thinking += turn.thinking_tokens
        if step.ending == "seconds":  # a call hung, and a resumed episode makes it again
            self._journal = None
        spent.seconds += self._seconds_of_the_turn()
        self._ending = step.ending
        if turn.stop == "token_limit" and turn.invalid:
            self._ending, self._bootstraps = self._room.tightest, step.ending != "turn_limit"

    def finish(self, outcome: Outcome) -> None:
        """Every role of a truncated episode gets its next state."""
        was_truncated = self._chats[self._role].episode.next_turn is not None
        for role, chat in self._chats.items():
            episode = chat.episode
            episode.errors = outcome.errors | episode.errors
            episode.messages = outcome.chats.get(role, episode.messages)
            episode.ending = self._ending if was_truncated and self._ending else "terminated"
            episode.outcome = dict(outcome.role_rewards.get(role, outcome.rewards))
            episode.success = outcome.success
            chat.place_rewards(outcome.turn_rewards)
            if chat.turn_after and len(episode.turns) > 1:
                episode.metrics["continued_rate"] = chat.continued / (len(episode.turns) - 1)
            episode.metrics = outcome.metrics | episode.metrics
            if not (was_truncated and self._bootstraps):
                episode.next_turn = None
            elif role != self._role:
                episode.next_turn = self._step.actor(role).prompt(chat, episode.messages)
            if cost := self._limits.length_cost:
                tokens = self._spent.sampled if len(self._chats) == 1 else episode.sampled_tokens
                episode.outcome["length_cost"] = -cost * tokens
            if self._limits.budgeted:
                turns = (turn for each in self._chats.values() for turn in each.episode.turns)
                episode.metrics["thinking_tokens"] = self._spent.thinking
                episode.metrics["cut_off_rate"] = float(any(turn.forced for turn in turns))
        self.has_ended = True
        self._flush(scores_lowest=outcome.scores_lowest)
        if self._journal and self.last and not self._journal.next_kind:
            rubric = self.start.env.env.rubric
            ending = self.last.as_json(for_judges=bool(rubric.judges or rubric.rankers))
            self._journal.write("ended", ending | {"segments": self.segments_emitted})

    def fail(self, failure: EnvFailure) -> None:
        """A crash after the policy has acted is a loss. Anything else leaves it unscored."""
        cause, is_solved = scrubbed(str(failure)), False
        if has_acted := any(chat.episode.turns for chat in self._chats.values()):
            outcome = self._host.after_a_failure()
            is_solved = outcome.success  # then the fault came later
            self._steps += outcome.steps
        is_lost = isinstance(failure, Crash) and has_acted and not is_solved
        if isinstance(failure, NotReplayable):
            self.release()
            self._clear()
            self.segments_emitted = self.start.segments_emitted
            cause = f"it cannot be resumed, because {cause}"
        elif self._is_replaying and not is_lost:
            raise UsageError(f"cannot resume from {self.start.journal}: {cause}")
        for chat in list(self._chats.values()) or [self._chat_of(next(iter(self._step.actors)))]:
            if not is_lost:
                chat.episode.ending, chat.episode.failure = "failed", cause
                chat.episode.success = is_solved
                continue
            chat.episode.errors = chat.episode.errors | {ENVIRONMENT: cause}
            chat.episode.next_turn = None
            if len(chat.steps) < len(chat.episode.turns):  # the turn that made it crash
                chat.steps.append(None)
                said = {"role": "assistant", "content": chat.episode.turns[-1].text}
                chat.episode.messages = [*chat.episode.messages, said]
        self.has_ended, self.has_failed = True, not is_lost
        self._flush(scores_lowest=is_lost)

    def go_on(self) -> None:
        """Begin the next segment, if the caller has taken the last."""
        if self._resume and not self.played:
            resume, self._resume, self._clock = self._resume, None, self._now()
            resume.future.set_result(None)

    def release(self) -> None:
        for role, chat in self._chats.items():
            self._step.actor(role).release(chat)

    @property
    def has_a_deadline(self) -> bool:
        """Its calls must then run in another thread, which can be given up on."""
        return self._limits.seconds is not None

    @property
    def seconds_for_a_call(self) -> float | None:
        """A call that is merely the last gets time enough to end the episode in good order."""
        if (limit := self._limits.seconds) is None:
            return None
        return max(limit - self._spent.seconds, limit / 2, LEAST_SECONDS_FOR_A_CALL)

    @property
    def _is_replaying(self) -> bool:
        return self.segments_emitted < self.start.segments_emitted

    def _observe(self, observation: Observation) -> list[Message]:
        """It returns the whole chat of the role that is to act."""
        self._observation, role = observation, observation.role
        self._observed[role] = self._observed.get(role, [])[: observation.kept] + observation.new
        self._steps += observation.steps
        return self._observed[role]

    def _chat_of(self, role: str) -> Chat:
        if role not in self._chats:
            start, task = self.start, self._task
            episode = Episode(
                task.id, start.group, task.kind, role=role, member=start.member, env=start.env.name
            )
            episode.answers = list(map(str, task.answers))
            episode.question = "" if task.messages else shorten(task.question, _QUESTION_CHARS)
            episode.trunk = start.snapshot.member if start.snapshot else None
            episode.expert_turns = len(start.prefix)
            self._chats[role] = Chat(episode, start.seed, start.temperature)
        return self._chats[role]

    async def _write(self, chat: Chat, turn: Turn, room: TokenBudget) -> Reply:
        actor, number = self._step.actor(self._role), len(chat.episode.turns)
        if number < len(self.start.prefix):
            return actor.take_over(chat, turn, self.start.prefix[number])
        if self.start.is_the_experts:
            return actor.take_over(chat, turn, await self._host.demonstrate())
        if self.start.asks_the_expert:
            turn.expert_ids = actor.written(chat, turn, await self._host.demonstrate())
        return await actor.write(chat, turn, room, self._journal)

    def _note_the_request(self, chat: Chat, turn: Turn) -> None:
        """An episode's messages are one row, which cannot show a sub-agent or a trimmed history."""
        found, latest = chat.parent_in(chat.messages), len(chat.episode.turns) - 1
        chat.continued += found is not None
        parent, added = (found[0], found[1][1:]) if found else (None, chat.messages)
        only_answers = parent == latest and all(m["role"] != "assistant" for m in added)
        if latest >= 0 and not only_answers:
            shown = self._step.actor(self._role).shown(added, () if found else chat.tools)
            turn.parent, turn.request = parent, copied(shown)

    async def _keep_a_snapshot(self) -> None:
        state, messages = await self._host.snapshot(), self._observed[self._role]
        chats = {role: chat.copy() for role, chat in self._chats.items()}
        whole = replace(self._observation, kept=0, new=messages, steps=tuple(self._steps))
        self.snapshots.append(
            Snapshot(state, chats, replace(self._spent), whole, self.start.member)
        )

    async def _pause(self) -> None:
        self._flush()
        if self.played:
            self._resume = Pending()
            await self._resume

    def _unflushed_turns(self) -> int:
        chats = self._chats.values()
        turns = (t for chat in chats for t in chat.episode.turns[chat.next_segment(self.has_ended)])
        return sum(not turn.copied for turn in turns)

    def _flush(self, scores_lowest: bool = False) -> None:
        """Hand over the turns since the last segment, each role's in a record of its own."""
        transcript = Transcript(self._task, tuple(self._steps))
        played = Rollout(transcript, self.start.seed, scores_lowest=scores_lowest)
        for role, chat in self._chats.items():
            span = chat.next_segment(self.has_ended)
            if self.has_ended or span.start < span.stop:
                record = chat.hand_over(span, self.has_ended)
                tools = () if chat.request else chat.tools  # an agent's may change in every turn
                record.messages = self._step.actor(role).shown(record.messages, tools)
                if role and self.has_ended and len(self._chats) == 1:
                    record.partner_turns = _turns_of_the_others(transcript, role)
                played.episodes.append(record)
                played.steps.append(chat.steps[span])
                earlier = sum(turn.reward for turn in chat.episode.turns[: span.start])
                played.earned_before.append(earlier)
            if not (role or self.start.keeps_snapshots):  # the next segment repeats only these
                chat.episode.messages = chat.episode.messages[: self._opening]
        self.played = None if self._is_replaying else played
        self.last = played if self.has_ended else None
        self.segments_emitted += 1

    def _now(self) -> float:
        return monotonic() - self._host.seconds_lost

    def _seconds_of_the_turn(self) -> float:
        """Under a time limit they are journalled, so that a resume ends at the same turn."""
        started, self._clock, journal = self._clock, self._now(), self._journal
        if journal and journal.next_kind == "seconds":
            return float(journal.recall("seconds"))
        if journal and not journal.next_kind and self._limits.seconds is not None:
            journal.write("seconds", self._clock - started)
        return self._clock - started


def _completion(turn: Turn, reply: Reply, context_tokens: int) -> Message:
    """The turn as a chat API would return it, with its finish reason and its usage."""
    action = reply.action
    message = action if isinstance(action, dict) else {"role": "assistant", "content": action}
    usage = {"prompt_tokens": max(context_tokens, reply.read), "completion_tokens": reply.written}
    reason = "length" if turn.stop == "token_limit" else "stop"
    return message | {"finish_reason": reason, "usage": usage}


def _turns_of_the_others(transcript: Transcript, role: str) -> list[tuple[int, str, str]]:
    turns, taken = [], 0
    for step in transcript.steps:
        if step.role == role:
            taken += 1
        else:
            text = "\n".join([step.action.text, *(result.text for result in step.results)])
            turns.append((taken, step.role, text))
    return turns
