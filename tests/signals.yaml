version: 1
bundles:
  test/signals:
    env: signal_game:Signals
    options: {max_turns: 2, partners: {judge: scripted}}
    rubric:
      own_side: {score: signal_game:own_side, per: outcome}
