"""Which cards the node has and which may be sold, as published on its Device."""
