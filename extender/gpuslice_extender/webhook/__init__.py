"""The admission webhook, which turns every valid GPU request into the normal form."""
