version: 1
bundles:
  test/posted-quest:
    env: outside_env:PostedQuest
    train: {keep_turns: 2}
    rubric:
      even: {score: outside_env:even, per: turn}
