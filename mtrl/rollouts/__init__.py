"""Playing episodes, tokens in and tokens out."""
