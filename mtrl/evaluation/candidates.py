"""The models that an evaluation scores, and where each is sampled."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import mkdtemp

from mtrl.config.commands import EvalConfig
from mtrl.config.conflicts import SERVER, Features, conflict_in, features_of, refuse_conflicts
from mtrl.rollouts.actors import Inference
from mtrl.rollouts.chat_api import ChatAPI
from mtrl.rollouts.environments import roles_with_a_policy
from mtrl.runs.checkpoints import needs_own_models
from mtrl.runtime import launcher

SCORE, AGAINST = "score", "against"


def configs_of(config: EvalConfig) -> dict[str, EvalConfig]:
    return {SCORE: config} | ({AGAINST: config.rival()} if config.against else {})


def check_combination(env: str, config: EvalConfig) -> Features:
    roles = roles_with_a_policy(env, config)
    refuse_conflicts(features := features_of(config, roles, needs_own_models(config, roles)))
    return features


class Candidate:
    """A model behind a chat API, or one that is loaded here and may be sampled on a server."""

    def __init__(self, env: str, name: str, config: EvalConfig, stack: ExitStack):
        """Whatever it opens is closed with `stack`."""
        self.name, self.config, self.server = name, config, None
        self._serving = stack.enter_context(ExitStack())
        ranks = launcher.ALONE
        if not config.base_url or launcher.rank_count() > 1:  # else it needs no torch
            from mtrl.models.loading import pick_device
            from mtrl.models.placement import join

            ranks = join(pick_device(config.device))
        if config.base_url:
            api = ChatAPI(config, roles_with_a_policy(env, config)[0], ranks)
            self.inference: Inference = stack.enter_context(closing(api))
            return
        from mtrl.models.inference import LocalInference
        from mtrl.models.serving.inference import server_for
        from mtrl.models.sources import load_policies

        suits_a_server = not conflict_in({SERVER: SERVER, **check_combination(env, config)})
        self.server = server_for(config, ranks, suits_a_server)
        self._policies = load_policies(env, config, ranks=ranks)
        self.inference = LocalInference(self._policies)

    def start_server(self) -> None:
        if self.server:
            self.inference = self._serving.enter_context(self._served())

    def stop_server(self) -> None:
        self._serving.close()
        self.inference.ranks.gather(None)  # its memory is free before any rank goes on

    @contextmanager
    def _served(self) -> Iterator[Inference]:
        from mtrl.models.serving.inference import SERVER_LOG, open_inference

        ranks = self.inference.ranks
        folder = Path(ranks.once(lambda: mkdtemp(prefix="mtrl-")))
        weights, log = folder / "weights", folder / SERVER_LOG
        with open_inference(self.server, self.config, self._policies, weights, log) as inference:
            yield inference
        if inference.is_remote and ranks.is_first:  # after a failure, its message names the log
            shutil.rmtree(folder, ignore_errors=True)
