"""Lets a server hold thousands of connections."""

import resource
from contextlib import suppress


def raise_descriptor_limit() -> None:
    """Each connection takes a descriptor, and the usual soft limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
