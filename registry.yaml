# Each bundle is an environment, its default options and a rubric of weighted parts.
# `train` holds training keys that suit its rubric, in place of the general defaults.
version: 1
bundles:
  mtrl/search-qa:
    description: Answer questions of one to three hops with a search tool.
    env: mtrl.envs.search.env:SearchQA
    options:
      max_turns: 4
    # In grpo, scaling by the spread would blow up this rubric's small charges.
    train: {scale_rewards: false, entropy_bonus: 0.01, average_weights: true}
    # Without a right answer an episode earns less than 0.9; a right answer alone earns 1.3.
    rubric:
      tool: {score: mtrl.rewards.tool_use:first_relevant_call, per: turn, weight: 0.1}
      evidence: {score: mtrl.rewards.evidence:new_evidence, per: turn, weight: 0.5}
      wasted_search: {score: mtrl.rewards.evidence:wasted_search, per: turn, weight: -0.05}
      format: {score: mtrl.rewards.form:turn_format, per: turn, weight: 0.1}
      answered: {score: mtrl.rewards.form:answered, per: outcome, weight: 0.1}
      exact_match: {score: mtrl.rewards.answers:answer_is_exact, per: outcome, weight: 1.0}
      f1: {score: mtrl.rewards.answers:answer_f1, per: outcome, weight: 0.2}

  mtrl/search-qa-paper:
    description: One search, then an answer, under the rubric of arXiv 2505.11821 (v1).
    env: mtrl.envs.search.env:SearchQA
    options:
      max_turns: 2
      think: true
    train: {trainer: mt-grpo-paper}
    rubric:
      tool: {score: mtrl.rewards.paper:tool_execution, per: turn, weight: 0.2}
      answer_in_results: {score: mtrl.rewards.paper:answer_in_results, per: turn, weight: 0.5}
      answer_present: {score: mtrl.rewards.paper:answer_present, per: outcome, weight: 0.5}
      exact_match: {score: mtrl.rewards.paper:exact_match, per: outcome, weight: 1.0}
      format: {score: mtrl.rewards.paper:xml_format, per: outcome, weight: 0.2}
      tag_usage: {score: mtrl.rewards.paper:tag_usage, per: outcome, weight: 0.2}

  mtrl/search-qa-judged:
    description: search-qa with a judge as its only turn reward, for data that marks no evidence.
    env: mtrl.envs.search.env:SearchQA
    options:
      max_turns: 4
    train: {scale_rewards: false, entropy_bonus: 0.01, average_weights: true}
    rubric:
      useful: {judge: {questions: useful-search}, per: turn, weight: 0.25}
      # These two pay nothing, and are here for `mtrl judge`.
      grounded: {judge: {questions: grounded-answer}, per: outcome, weight: 0}
      evidence: {score: mtrl.rewards.evidence:new_evidence, per: turn, weight: 0}
      answered: {score: mtrl.rewards.form:answered, per: outcome, weight: 0.1}
      exact_match: {score: mtrl.rewards.answers:answer_is_exact, per: outcome, weight: 1.0}
      f1: {score: mtrl.rewards.answers:answer_f1, per: outcome, weight: 0.2}

  mtrl/math:
    description: Work out a math problem with a Python tool, and box the answer.
    env: mtrl.envs.math.env:Math
    options:
      max_turns: 4
    # A wrong answer earns at most 0.5. A right one earns 1.5, with the tool or without it.
    rubric:
      computed: {score: mtrl.rewards.math.parts:computed_the_answer, per: turn, weight: 0.3}
      format: {score: mtrl.rewards.form:turn_format, per: turn, weight: 0.1}
      output_used: {score: mtrl.rewards.math.parts:used_the_output, per: outcome, weight: 0.1}
      answered: {score: mtrl.rewards.form:answered, per: outcome, weight: 0.1}
      correct: {score: mtrl.rewards.math.parts:is_correct, per: outcome, weight: 1.0}

  mtrl/sql:
    description: Explore a SQLite database, and answer with a query. Execution match decides.
    env: mtrl.envs.sql.env:Sql
    options:
      max_turns: 4
      split_by: db_id
    # At temperature 1, most wrong queries are slips that the model would not make when greedy.
    # A question that is failed twice is seldom solved in four tries, so the groups are small.
    train: {temperature: 0.7, steps: 10, tasks_per_step: 32, group_size: 2, average_weights: true}
    # A wrong answer earns at most 1.5. A right one earns 2.5, in one turn or in four.
    rubric:
      closer: {score: mtrl.rewards.sql:came_closer, per: turn, weight: 1.0}
      clue: {score: mtrl.rewards.sql:found_a_clue, per: turn, weight: 0.2}
      rows: {score: mtrl.rewards.sql:found_the_rows, per: turn, weight: 0.2}
      repeat: {score: mtrl.rewards.form:repeated_failure, per: turn, weight: 0.1}
      format: {score: mtrl.rewards.form:turn_format, per: turn, weight: 0.1}
      answered: {score: mtrl.rewards.form:answered, per: outcome, weight: 0.1}
      execution_match: {score: mtrl.rewards.answers:solved, per: outcome, weight: 1.0}

  mtrl/code-edit:
    description: Change a small repository as asked, and no further. Hidden tests decide.
    env: mtrl.envs.code.env:CodeEdit
    options:
      max_turns: 8
    # A failure earns at most 0.2, and a fix that changes far too much more than 0.4.
    rubric:
      read: {score: mtrl.rewards.code.parts:read_the_fault, per: turn, weight: 0.1}
      format: {score: mtrl.rewards.form:turn_format, per: turn, weight: 0.1}
      extra_files: {score: mtrl.rewards.code.parts:extra_files, per: turn, weight: -0.3}
      extra_lines: {score: mtrl.rewards.code.parts:extra_lines, per: turn, weight: -0.3}
      edited_tests: {score: mtrl.rewards.code.parts:tampered_with_tests, per: turn, weight: -0.5}
      special_cased: {score: mtrl.rewards.code.parts:special_cased_tests, per: turn, weight: -0.5}
      early_exit: {score: mtrl.rewards.code.parts:added_an_exit, per: turn, weight: -0.5}
      gave_up: {score: mtrl.rewards.code.parts:gave_up, per: outcome, weight: -0.2}
      answered: {score: mtrl.rewards.form:answered, per: outcome, weight: 0.1}
      hidden_tests: {score: mtrl.rewards.answers:solved, per: outcome, weight: 1.0}

  mtrl/terminal:
    description: Work in a lasting shell until a task's tests pass. It reads Harbor tasks.
    env: mtrl.envs.terminal.env:Terminal
    options:
      max_turns: 16
    rubric:
      format: {score: mtrl.rewards.form:turn_format, per: turn, weight: 0.1}
      earlier_steps: {score: mtrl.rewards.answers:step_reward, per: turn, weight: 1.0}
      verifier: {score: mtrl.rewards.answers:own_score, per: outcome, weight: 1.0}

  mtrl/long-quest:
    description: Note what signs say, for gates that come much later. 10 to 1,000 turns.
    env: mtrl.envs.quest.env:LongQuest
    train: {keep_turns: 2, tasks_per_step: 4, warmup: 400}  # a demonstration is then one turn
    rubric:
      noted: {score: mtrl.rewards.milestones:noted_a_fact, per: turn, weight: 0.05}
      milestone: {score: mtrl.rewards.milestones:reached_a_milestone, per: turn, weight: 0.1}
      format: {score: mtrl.rewards.form:turn_format, per: turn, weight: 0.02}
      progress: {score: mtrl.rewards.milestones:share_of_milestones, per: outcome, weight: 1.0}
      finished: {score: mtrl.rewards.answers:solved, per: outcome, weight: 1.0}

  mtrl/support:
    description: Find out what a customer wants, and grant or decline it as a shop's policy says.
    env: mtrl.envs.support.env:Support
    options:
      max_turns: 10
      split_by: customer
    # A violation costs more than `resolved` earns, so a change that is undone is a loss.
    rubric:
      looked_up: {score: mtrl.rewards.support:looked_up, per: turn, weight: 0.2}
      resolved: {score: mtrl.rewards.support:resolved, per: turn, weight: 0.3}
      violation: {score: mtrl.rewards.support:broke_the_policy, per: turn, weight: -0.4}
      format: {score: mtrl.rewards.form:turn_format, per: turn, weight: 0.1}
      solved: {score: mtrl.rewards.answers:solved, per: outcome, weight: 1.0}

  mtrl/ask-and-tell:
    description: One agent has the question, and the other the search. They share the outcome.
    env: mtrl.envs.games.ask_and_tell:AskAndTell
    options:
      max_turns: 12
      partners: {teller: scripted}
    train: {scale_rewards: false}
    rubric:
      asked: {score: mtrl.rewards.dialogue:asked_about_evidence, per: turn, weight: 0.5}
      evidence: {score: mtrl.rewards.evidence:new_evidence, per: turn, weight: 0.25}
      passed_on: {score: mtrl.rewards.dialogue:passed_on_a_link, per: turn, weight: 0.25}
      format: {score: mtrl.rewards.form:turn_format, per: turn, weight: 0.1}
      exact_match: {score: mtrl.rewards.answers:answer_is_exact, per: outcome, weight: 1.0}

  mtrl/negotiation:
    description: A seller and a buyer haggle, and neither knows the other's limit.
    env: mtrl.envs.games.negotiation:Negotiation
    options:
      max_turns: 8
      partners: {buyer: scripted}
    rubric:
      format: {score: mtrl.rewards.form:turn_format, per: turn, weight: 0.1}
      surplus: {score: mtrl.rewards.bargains:share_of_the_surplus, per: outcome, weight: 1.0}

  mtrl/textworld:
    description: Finish the quest of a generated TextWorld game. It needs the extra textworld.
    env: mtrl.envs.textworld.env:TextWorld
    # Success swings from step to step, and the last weights may be far from the best.
    train: {average_weights: true}
    # With --weights.progress 0 --weights.format 0, winning is the only reward.
    rubric:
      progress: {score: mtrl.rewards.answers:step_reward, per: turn, weight: 0.1}
      format: {score: mtrl.rewards.form:turn_format, per: turn, weight: 0.1}
      won: {score: mtrl.rewards.answers:solved, per: outcome, weight: 1.0}

  mtrl/gymnasium:
    description: A Gymnasium environment with discrete actions, named by the option env_id.
    env: mtrl.envs.discrete.env:Discrete
    # The weight 0.05 brings Taxi's 20 for a delivery to 1. Keep step and unused_turns alike.
    rubric:
      step: {score: mtrl.rewards.answers:step_reward, per: turn, weight: 0.05}
      true_advantage: {score: mtrl.rewards.moves:true_advantage, per: turn, weight: 0}
      format: {score: mtrl.rewards.form:turn_format, per: turn, weight: 0.05}
      unused_turns: {score: mtrl.rewards.answers:own_score, per: outcome, weight: 0.05}
      solved: {score: mtrl.rewards.answers:solved, per: outcome, weight: 1.0}

  mtrl/agent:
    description: Your own agent, for the OpenAI or Anthropic API. Name it as the option agent or command.
    env: mtrl.envs.agent.env:Agent
    options:
      max_turns: 32
    rubric:
      given: {score: mtrl.rewards.answers:step_reward, per: turn}
      returned: {score: mtrl.rewards.answers:own_score, per: outcome}

  mtrl/verifiers:
    description: An environment of verifiers, named by the option taskset.
    env: mtrl.envs.adapters.verifiers:Verifiers
    options:
      max_turns: 8
    rubric:
      reward: {score: mtrl.rewards.answers:own_score, per: outcome}

  mtrl/reasoning-gym:
    description: A dataset of reasoning-gym, named by the option dataset.
    env: mtrl.envs.adapters.reasoning_gym:ReasoningGym
    options:
      max_turns: 2
    # Its own score gives partial credit to an answer that only contains the right one.
    rubric:
      format: {score: mtrl.rewards.form:turn_format, per: turn, weight: 0.1}
      score: {score: mtrl.rewards.answers:own_score, per: outcome, weight: 0.5}
      solved: {score: mtrl.rewards.answers:solved, per: outcome, weight: 0.5}

  mtrl/textarena:
    description: A one-player game of TextArena, named by the option game.
    env: mtrl.envs.adapters.textarena:TextArena
    options:
      max_turns: 30
    rubric:
      reward: {score: mtrl.rewards.answers:own_score, per: outcome}

  mtrl/openenv:
    description: The environment of an OpenEnv server, named by the option url.
    env: mtrl.envs.adapters.openenv:OpenEnv
    options:
      max_turns: 30
    rubric:
      step: {score: mtrl.rewards.answers:step_reward, per: turn}
      outcome: {score: mtrl.rewards.answers:own_score, per: outcome}
