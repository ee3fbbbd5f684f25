"""The device plugin that hands containers the slices which the extender granted them."""
