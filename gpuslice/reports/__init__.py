"""What `status`, `explain` and `doctor` find, as values that any front end can show."""
