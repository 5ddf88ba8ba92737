from mtrl.rollouts.judging import lower_rewards_that_raised, put_crashes_last

__all__ = ["lower_rewards_that_raised", "put_crashes_last"]
