"""`defrag` and `drain`: which pods would move, and where."""
