"""Fill a cluster with pods that take no time, to compare how policies pack."""
