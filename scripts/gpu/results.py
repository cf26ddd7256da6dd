"""The record of check_gpu's outcomes, which is written as they come and lets a later call go on."""

import dataclasses
import json
import re
import threading
import zlib
from pathlib import Path
from typing import Any

from outcomes import Check, Outcome


def write_json(file: Path, content: Any) -> None:
    """A kill leaves either the old file or the new one."""
    draft = file.with_name(f"{file.name}.draft")
    draft.write_text(json.dumps(content, indent=2) + "\n")
    draft.replace(file)


class Results:
    """One file for each device, so that a rehearsal never passes for a GPU's run. No folder keeps nothing."""

    def __init__(self, folder: Path | None, device_name: str, program: Path) -> None:
        self._file = (
            folder / f"{re.sub(r'[^A-Za-z0-9]+', '-', device_name).strip('-')}.json" if folder else None
        )
        self._device_name = device_name
        self._build = f"{zlib.crc32(program.read_bytes()):08x}"
        self._lock = threading.Lock()
        earlier = json.loads(self._file.read_text()) if self._file and self._file.exists() else {}
        self._checks: dict[str, dict[str, Any]] = earlier.get("checks", {})
        # The peers' times hold for any build of dstrain.
        self.timings: list[dict[str, Any]] = [
            row
            for row in earlier.get("timings", [])
            if earlier["build"] == self._build or not row["system"].startswith("dstrain")
        ]

    def verdict_on(self, check: Check) -> str:
        """The word for this build: that of its outcome, or `left` if it has none or was cut."""
        entry = self._checks.get(check.name, {})
        return entry["verdict"] if entry.get("build") == self._build and entry["verdict"] != "cut" else "left"

    def still_to_run(self, checks: list[Check]) -> list[Check]:
        """In their order, but with those that promise least news at the end."""

        def lateness(check: Check) -> int:
            entry = self._checks.get(check.name)
            if entry is None:
                return 0
            if entry["build"] != self._build:
                return 2 if entry["verdict"] in ("ok", "open") else 0
            # One that was cut twice may be longer than a budget, and must not hold up the others for ever.
            return 0 if entry["verdict"] == "cut" and entry["tries"] < 2 else 1

        return sorted((check for check in checks if self.verdict_on(check) != "ok"), key=lateness)

    def add(self, check: Check, outcome: Outcome) -> None:
        with self._lock:
            tries = self._checks.get(check.name, {}).get("tries", 0) + 1
            self._checks[check.name] = dataclasses.asdict(outcome) | {"build": self._build, "tries": tries}
            self.save()

    def save(self) -> None:
        if self._file:
            content = {"device": self._device_name, "build": self._build}
            write_json(self._file, content | {"checks": self._checks, "timings": self.timings})
