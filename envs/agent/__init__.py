"""An agent that was written for the OpenAI API, as an environment."""
