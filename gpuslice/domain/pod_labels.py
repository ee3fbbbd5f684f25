"""The pod labels that agents export, and by which `usage` can group."""

import re

DEFAULT_KEYS = ("team", "project", "cost-center", "app", "app.kubernetes.io/name")
LABEL_KEY = re.compile(r"(?:[a-z0-9.-]{1,253}/)?[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
