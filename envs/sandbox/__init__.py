"""Running model-written Python away from the user's machine, or walled off on it."""
