"""Record which path each piece of work took: a fast path, or upstream's code where that does not cover the input."""

import logging

logger = logging.getLogger("mps_ports")

# The reason for each fallback so far, by port and by the work that fell back. ``status()`` lists them.
FALLBACKS: dict[tuple[str, str], list[str]] = {}
# How each piece of work last took a fast path, by port and by work.
FAST_PATHS: dict[tuple[str, str], str] = {}
# The safe operators that have served a call, each with the fault of torch's that it avoided, in the order of first use.
CURES_USED: dict[tuple[str, str], None] = {}


class PortWarning(UserWarning):
    """The category of the ports' own warnings, which tells them from those of the frameworks."""


class NotCovered(Exception):
    """A fast path cannot stand in for upstream. The message completes a sentence that ends in "because"."""


def require_covered(condition: object, reason: str) -> None:
    """Raise ``NotCovered(reason)`` unless ``condition`` holds."""
    if not condition:
        raise NotCovered(reason)


def report_fast_path(port: str, work: str, how: str) -> None:
    """Record for ``status()`` that some work took a fast path. It costs one write to a dictionary.

    Args:
        port: The port's name, such as "pyg".
        work: What was done, in the same words as for ``report_fallback``, such as "Training".
        how: Words that follow "took the fast path:", such as "one fused step".
    """
    FAST_PATHS[port, work] = how


def report_fallback(port: str, work: str, reason: NotCovered | str, warn: bool = True) -> None:
    """Record for ``status()`` that some work takes upstream's path, and log one warning for each new reason.

    Python prints the warning to stderr even if the program has not set up logging.

    Args:
        port: The port's name, such as "pyg".
        work: The subject of the warning's sentence, such as "Training".
        reason: Words that follow "because". Leave out sizes that vary from call to call, since each new text warns.
        warn: False where the fast path would have gained nothing.
    """
    reasons = FALLBACKS.setdefault((port, work), [])
    if str(reason) not in reasons:
        reasons.append(str(reason))
        logger.log(
            logging.WARNING if warn else logging.INFO, "%s takes upstream's slower path, because %s.", work, reason
        )
