"""Check a plan against what the books do not know: ports, affinity, volumes and budgets."""
