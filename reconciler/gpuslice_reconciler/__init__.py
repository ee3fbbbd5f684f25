"""Turns Devices into node resources and labels."""
