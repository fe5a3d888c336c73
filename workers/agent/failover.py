"""What a remote agent does while it has no controller: wait, leave, or queue a successor."""

import os
import time
from contextlib import suppress
from pathlib import Path

from ranktide.common.launch.errors import PlatformError
from ranktide.common.launch.launcher import GangLauncher
from ranktide.common.run_folder import RunFolder

from ..protocol.messages import AgentSettings

MOST_TRIES = 8


class LeaseWatch:
    def __init__(self, folder: RunFolder, launcher: GangLauncher, orders: AgentSettings) -> None:
        self._folder = folder
        self._launcher, self._node = launcher, launcher.this_node()
        self._patience_s = orders.node_timeout_s
        self._controller_node = orders.controller_node
        self._controller = Path(f"/proc/{orders.controller_pid}")
        self._sees_controller = self._node == orders.controller_node and self._controller.exists()
        self.reset()

    def reset(self) -> None:
        self._renewal = 0
        self._changed_at = time.monotonic()

    def run_is_over(self) -> bool:
        """Look at the controller's lease, and hand the run to a new job if it has expired."""
        folder = self._folder
        if self._sees_controller and not self._controller.exists():
            # It crashed on a healthy node. Its script goes on, and a successor would not help.
            with suppress(OSError):
                folder.released.touch()
        with suppress(OSError):
            os.listdir(folder.journal)  # or NFS may answer from its cache of missing files
        if folder.released.exists() or folder.next_lease.exists():
            return True
        try:
            # Opening makes NFS ask its server. Only a change counts, since clocks differ.
            with folder.lease.open("rb") as lease:
                renewal = os.fstat(lease.fileno()).st_mtime_ns
        except FileNotFoundError:
            return True
        if renewal != self._renewal:
            self._renewal, self._changed_at = renewal, time.monotonic()
        periods = int((time.monotonic() - self._changed_at) / self._patience_s)
        return periods > 0 and self._hand_over(periods)

    def outwait(self, look_every_s: float) -> None:
        """For an agent that never reached the controller. Returns once that shows life, too."""
        if self.run_is_over():
            return
        first = self._renewal
        while self._renewal == first:
            time.sleep(look_every_s)
            if self.run_is_over():
                return

    def _hand_over(self, periods: int) -> bool:
        folder = self._folder
        if not folder.job_description.exists():
            return True  # no batch script could be run again
        description = folder.job_description.read_bytes()
        controller_node = self._controller_node
        if self._node == controller_node and periods == 1:
            return False  # if the controller is cut off, so are we
        try:
            # One agent tries in each period. All who succeed get the same job.
            (folder.scratch / f"successor-{periods}").mkdir()
        except FileExistsError:
            return False
        try:
            self._launcher.replace_job(description, controller_node)
        except PlatformError as error:
            print(f"{self._node} could not hand the run to a successor job: {error}", flush=True)
            return periods >= MOST_TRIES
        return True
