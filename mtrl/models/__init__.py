"""The torch side: a policy, and the prefix tree that it samples and trains through."""
