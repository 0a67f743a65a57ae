class LaunchError(Exception):
    """A failure that the operator can mend. The message says how, and is shown without a trace."""
