"""Which cards may be sold: faults and recovery, cordons, and rival device plugins."""
