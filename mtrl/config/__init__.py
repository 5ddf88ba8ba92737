"""Settings, which are the same in Python, in YAML and as flags."""
