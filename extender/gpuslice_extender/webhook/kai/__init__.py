"""Pods that were written for KAI, or for Run:ai, of which KAI is the open part."""
