"""Times the calibration model in a process that never imports the subject.

Process-wide state, such as a torch mode, a patched function or a thread that holds the GIL, slows the calibration
model along with the subject, and so cancels out of their ratio. The control process is free of it.
"""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil

from verify_llama.latency.calls import CallFactory
from verify_llama.latency.timing import configure_timing, warm_up

# Copied at import, before an adapter can change either.
_ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


class ControlProcess:
    def __init__(self, device: str) -> None:
        self.device = device
        self.error_message: str | None = None  # for example, the GPU admits only one process

    def build_call(self, factory: CallFactory) -> None:
        self._send_request(factory)

    def time_sample(self) -> float | None:
        """Seconds for one sample of the last call built, or None if the process has failed."""
        # Cores of a shared host differ in speed, so use the current one where the platform allows it.
        with suppress(AttributeError, psutil.Error, OSError, ValueError):
            self._process.cpu_affinity([psutil.Process().cpu_num()])
        return self._send_request(None)

    def close(self) -> None:
        if process := vars(self).pop("_process", None):
            process.communicate()  # it exits at the end of its input

    @cached_property
    def _process(self) -> psutil.Popen:
        command = [sys.executable, "-m", __name__, self.device]
        package_root = Path(__file__).parents[2]
        return psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=_ENVIRONMENT, cwd=package_root)

    def _send_request(self, factory: CallFactory | None) -> float | None:
        if self.error_message is None:
            try:
                pickle.dump(factory, self._process.stdin)
                self._process.stdin.flush()
                return float(self._process.stdout.readline())
            except (OSError, ValueError):
                self.error_message = f"the control process exited with status {self._process.wait()}"
        return None


def main() -> None:
    # Libraries may print, so replies use a private copy of stdout.
    with os.fdopen(os.dup(1), "w") as replies, configure_timing(sys.argv[1]) as timer, suppress(EOFError):
        os.dup2(2, 1)
        while True:
            if factory := pickle.load(sys.stdin.buffer):
                call = warm_up(factory())
            print(0 if factory else timer(call), file=replies, flush=True)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
