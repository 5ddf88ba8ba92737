version: 1
bundles:
  test/signals:
    env: signal_game:Signals
    options: {max_turns: 2, partners: {judge: scripted}}
    rubric:
      own_side: {score: signal_game:own_side, per: outcome}
  test/relay:
    env: signal_game:Relay
    options: {max_turns: 6}
    rubric:
      even: {score: signal_game:even_turn, per: turn, weight: 0.1}
      opening: {score: signal_game:even_opening, per: outcome}
