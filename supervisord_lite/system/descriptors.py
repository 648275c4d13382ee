"""The daemon's own limit on open descriptors.

Workers must get the original limit, and only a full fork can give a child another limit than its
parent's. So ours is raised when it starts to matter, and small fleets keep vfork's speed.
"""

import resource

ORIGINAL = resource.getrlimit(resource.RLIMIT_NOFILE)
_MOST_SPARE = 48
_raised = False


def note(descriptor: int) -> None:
    """New descriptors take the lowest free number, so that number says how many are in use."""
    global _raised
    soft, hard = ORIGINAL
    if not _raised and soft < hard and descriptor > soft // 2:
        _raised = True
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def is_scarce(descriptor: int) -> bool:
    """As `note`. True if it is one of the last few, which are kept for svctl and for incidents."""
    note(descriptor)
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return descriptor >= limit - min(_MOST_SPARE, limit // 4)


def is_raised() -> bool:
    return _raised
