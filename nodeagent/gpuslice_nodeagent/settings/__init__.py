"""The agent's settings, each checked as it is made."""
