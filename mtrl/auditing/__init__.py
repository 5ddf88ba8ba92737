"""Whether a reward can be trusted: cheats against a rubric, signs in a run, a judge's accuracy."""
