"""Grammars for a turn: what a request demands, in the model's own format, as masks over tokens."""
