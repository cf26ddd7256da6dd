"""Starts dstrain and other programs, and reads what they leave."""

import json
import subprocess
import tempfile
import threading
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outcomes import require

REPO = Path(__file__).resolve().parents[2]
TIMEOUT_S = 200

Settings = dict[str, Any]


def execute(command: list[Any], timeout_s: float = TIMEOUT_S) -> str:
    # `timeout` sends SIGTERM, on which mpirun takes its ranks with it.
    words = [str(word) for word in ("timeout", "--kill-after=10", timeout_s, *command)]
    result = subprocess.run(words, capture_output=True, text=True, check=False, stdin=subprocess.DEVNULL)
    require(
        result.returncode == 0,
        f"exit status {result.returncode}\n{result.stdout[-1500:]}{result.stderr[-1500:]}",
    )
    return result.stdout


def launcher_for(ranks: int, folder: Path) -> list[Any]:
    # Open MPI 4's launchers race to make one folder when they start together.
    return ["env", f"TMPDIR={folder}", "mpirun", "-np", ranks] if ranks > 1 else []


@dataclass(frozen=True)
class Run:
    steps: list[Settings]
    summary: Settings
    weights_checksum: int | None  # Only under train.deterministic, since a model may be huge.


class Runner:
    def __init__(self, build: Path, device: str, scratch: Path) -> None:
        self.build = build
        self.device = device
        self.on_gpu = device == "cuda"
        self.scratch = scratch
        self._runs: dict[str, Run] = {}
        self._locks: dict[str, threading.Lock] = {}

    def plan(self, settings: Settings, ranks: int = 1) -> Settings:
        command = self._command(settings, config=None)
        estimate: Settings = json.loads(execute([*command, "plan", "--json", "--ranks", ranks]))
        return estimate

    def prepare(self, settings: Settings, config: Path | None = None) -> None:
        execute([*self._command(settings, config), "prepare"])

    def train(
        self,
        settings: Settings,
        ranks: int = 1,
        config: Path | None = None,
        timeout_s: float = TIMEOUT_S,
        wrapper: Sequence[str] = (),
    ) -> Run:
        """Checks that ask for the same run share it, from whatever thread. `wrapper` starts the command."""
        key = repr((sorted(settings.items()), ranks, config, wrapper))
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._runs:
                with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
                    self._runs[key] = self.launch(Path(folder), settings, ranks, config, timeout_s, wrapper)
            return self._runs[key]

    def launch(
        self,
        folder: Path,
        settings: Settings,
        ranks: int = 1,
        config: Path | None = None,
        timeout_s: float = TIMEOUT_S,
        wrapper: Sequence[str] = (),
    ) -> Run:
        """Trains into a folder of the caller's, which may hold a run to go on with."""
        launcher = [*wrapper, *launcher_for(ranks, folder)]
        execute([*launcher, *self._command(settings | {"train.output_dir": str(folder)}, config)], timeout_s)
        weights = folder / "model" / "model.safetensors"
        lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        summary = json.loads((folder / "summary.json").read_text())
        has_checksum = settings.get("train.deterministic") and summary["status"] == "complete"
        return Run(
            steps=[line for line in lines if "loss" in line],
            summary=summary,
            weights_checksum=zlib.crc32(weights.read_bytes()) if has_checksum else None,
        )

    def _command(self, settings: Settings, config: Path | None) -> list[Any]:
        command = [self.build / "dstrain", *(["--config", config] if config else [])]
        for key, value in ({"train.device": self.device, "debug.mimic_gpu": True} | settings).items():
            command += ["--set", f"{key}={json.dumps(value)}"]
        return command
