"""What a node autoscaler cannot work out from totals: the cards that are lacking, or spare."""
