"""What a check is, how it is chosen by name, and how it ends."""

import time
from collections.abc import Callable
from dataclasses import dataclass


class CheckFailedError(Exception):
    pass


class NotCheckedError(Exception):
    pass


class OutOfTimeError(Exception):
    """The budget of the whole run is spent."""


def require(condition: bool, report: str) -> str:
    if not condition:
        raise CheckFailedError(report)
    return report


@dataclass(frozen=True)
class Outcome:
    verdict: str  # ok, open, FAILED, or cut where the budget ended it.
    report: str
    seconds: float


@dataclass(frozen=True)
class Check:
    name: str  # Words joined by slashes.
    action: Callable[[], str]  # Returns a short report, or raises one of the errors above.
    alone: bool = False  # Whether it needs the GPU to itself.
    is_timing: bool = False  # Whether only a real GPU can judge it.

    def answers_to(self, name: str) -> bool:
        return set(name.split("/")) <= set(self.name.split("/"))

    def attempt(self) -> Outcome:
        """Also prints a line."""
        began = time.monotonic()
        try:
            verdict, report = "ok", self.action()
        except NotCheckedError as error:
            verdict, report = "open", str(error)
        except OutOfTimeError:
            verdict, report = "cut", "the budget ran out"
        except CheckFailedError as error:
            verdict, report = "FAILED", str(error)
        except Exception as error:  # Time on a GPU is scarce, so the other checks still run.
            verdict, report = "FAILED", repr(error)
        seconds = time.monotonic() - began
        print(f"{verdict:6} {self.name} ({seconds:.0f} s): {report}\n", end="", flush=True)
        return Outcome(verdict, report, round(seconds, 1))
