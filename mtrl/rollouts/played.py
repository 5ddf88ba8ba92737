from mtrl.rollouts.judging import Rollout

__all__ = ["Rollout"]
