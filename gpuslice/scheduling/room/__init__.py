"""The one way to make room: rules, a search, and plans."""
