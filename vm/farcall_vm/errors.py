"""The errors that farcall raises, the same in a local and a remote session."""


class Error(Exception):
    """The base of every farcall error."""


class InvalidExecutable(Error):
    """A file or program is malformed, fails verification or cannot run on the Target."""


class InvalidArgument(Error):
    """An argument or option has the wrong name, count, type or shape."""


class NotFound(Error):
    """No such file, function, model, Target or handle."""


class ExecutionError(Error):
    """A program failed while it ran."""


class Timeout(Error):
    """A deadline passed."""


class Cancelled(Error):
    """The call was cancelled."""


class ResourceExhausted(Error):
    """A limit was reached."""


class Unavailable(Error):
    """The server, session or worker cannot be reached, or is gone."""


class PermissionDenied(Error):
    """Credentials are missing or wrong, or the server forbids this."""
