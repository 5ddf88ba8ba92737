version: 1
bundles:
  speed/eight-turn:
    env: benchmarks.speed.environments:quiz
    options: {max_turns: 4, turns: 8}
    rubric:
      evidence: {score: mtrl.rewards.evidence:new_evidence, per: turn, weight: 0.5}
      format: {score: mtrl.rewards.form:turn_format, per: turn, weight: 0.1}
      exact_match: {score: mtrl.rewards.answers:answer_is_exact, per: outcome, weight: 1.0}
      f1: {score: mtrl.rewards.answers:answer_f1, per: outcome, weight: 0.2}

  speed/single-turn:
    env: benchmarks.speed.environments:Story
    options: {max_turns: 1}
    rubric:
      variety: {score: benchmarks.speed.environments:variety, per: outcome}

  speed/scripted:
    env: benchmarks.speed.environments:scripted
    options: {max_turns: 1, turns: 4}
    rubric:
      variety: {score: benchmarks.speed.environments:variety, per: outcome}
