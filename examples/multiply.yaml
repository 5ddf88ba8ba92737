version: 1
bundles:
  examples/multiply:
    description: Multiply two numbers with a tool.
    env: multiply:Multiply
    options:
      max_turns: 3
    rubric:
      computed: {score: multiply:computed_the_product, per: turn, weight: 0.3}
      exact_match: {score: mtrl.rewards.answers:answer_is_exact, per: outcome, weight: 1.0}
