version: 1
bundles:
  test/coin:
    env: coin_env:Coin
    options: {max_turns: 3}
    rubric:
      heads: {score: coin_env:called_heads, per: turn, weight: 0.5}
      exact_match: {score: mtrl.rewards.answers:answer_is_exact, per: outcome}
  test/judged-coin:
    env: coin_env:Coin
    options: {max_turns: 3}
    rubric:
      fine: {judge: {questions: ["Fine?"]}, per: outcome}
