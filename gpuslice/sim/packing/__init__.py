"""The packing simulator: replays a trace through the placement code that the extender runs."""
