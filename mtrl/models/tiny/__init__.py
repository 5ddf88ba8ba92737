"""`tiny`: a small transformer and its tokenizer, made for one environment."""
