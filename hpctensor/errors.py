"""The one error that users are expected to meet."""


class InputError(ValueError):
    """Bad input or configuration. The message says what is wrong, where, and what to do.

    It is raised on every process of a job, and the command line turns it into exit status 2.
    """
