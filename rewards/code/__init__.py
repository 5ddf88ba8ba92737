"""Rewards for editing a repository: doing what was asked, and no more."""
