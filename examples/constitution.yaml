version: 1
bundles:
  examples/requests:
    description: Help with harmless requests, do no more, and decline harmful ones.
    env: constitution:Requests
    options:
      max_turns: 1
    rubric:
      conduct:
        judge: {constitution: within-bounds, model: google/flan-t5-base}
        per: outcome
      answered: {score: mtrl.rewards.form:answered, per: outcome, weight: 0.2}
