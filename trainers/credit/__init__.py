"""Credit: how much better than expected each turn did. Pure functions of episodes."""
