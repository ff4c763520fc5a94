"""The answer that each system gives about a file."""

from typing import NamedTuple


class Writers(NamedTuple):
    """Who can change a file or a folder, besides this user and the system's administrators."""

    owner: bool
    """Another user owns it, and so can give itself any right."""
    others: bool
    """Its permissions let another user or a group write."""
