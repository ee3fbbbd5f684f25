"""What `status`, `explain` and `doctor` find, as values, and how each is shown."""
