"""The errors of graders and tools, whose class decides whether an attempt is trained on."""


class GraderError(Exception):
    """A fault of a grader or a tool that the reply cannot have caused.

    The attempt is left out of training.
    """


class BadResultError(GraderError):
    """A grader gave no usable result, and the reply may be why. The attempt counts as wrong."""


class GraderTimeoutError(TimeoutError):
    """A grader exceeded its own time limit on a reply."""
