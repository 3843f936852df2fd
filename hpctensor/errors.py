"""The errors that users are expected to meet."""


class InputError(ValueError):
    """Bad input or configuration. The message says what is wrong, where, and what to do.

    It is raised on every process of a job, and the command line turns it into exit status 2.
    """


class Interrupted(Exception):
    """A signal or a time limit stopped the fit, and a checkpoint was written. The same call goes on from it.

    It is raised on every process of a job, and the command line turns it into exit status 75.
    """
