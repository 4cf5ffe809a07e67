"""Work that the window does not wait for. Its results arrive in the window's thread."""

import json
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from qtpy.QtCore import QObject, QProcess, QProcessEnvironment, Qt, Signal

from segwright import InputError

Then = Callable[[Any], object]
Otherwise = Callable[[BaseException], object]


class Disk(QObject):
    """Reads and writes files on one thread, in the order of the calls."""

    _ended = Signal(object, object, object)

    def __init__(self) -> None:
        super().__init__()
        self._thread = ThreadPoolExecutor(1)
        self._ended.connect(self._deliver, Qt.ConnectionType.QueuedConnection)

    def run(self, work: Callable[[], object], then: Then, otherwise: Otherwise) -> Future[object]:
        """Do some work, and pass on its result or its error."""
        future = self._thread.submit(work)
        future.add_done_callback(lambda _: self._ended.emit(future, then, otherwise))
        return future

    def _deliver(self, future: Future[object], then: Then, otherwise: Otherwise) -> None:
        error = future.exception()
        if error:
            otherwise(error)
        else:
            then(future.result())


class Remote(QObject):
    """Sends requests to a `Worker` in another process, which starts when it is first needed."""

    lost = Signal()
    """The process has died, and its model with it."""

    def __init__(self) -> None:
        super().__init__()
        self._scratch = TemporaryDirectory(prefix="segwright-", ignore_cleanup_errors=True)
        self.scratch = Path(self._scratch.name)
        self._requests: deque[tuple[bytes, Then, Otherwise]] = deque()
        self.process = QProcess(self)
        self.process.setProcessChannelMode(QProcess.ProcessChannelMode.ForwardedErrorChannel)
        self.process.readyReadStandardOutput.connect(self._receive)
        self.process.errorOccurred.connect(self._check)
        self.process.finished.connect(self._check)
        environment = QProcessEnvironment.systemEnvironment()
        environment.insert("TMPDIR", str(self.scratch))  # so that its files are removed even if it is killed
        self.process.setProcessEnvironment(environment)

    def ask(self, name: str, then: Then, otherwise: Otherwise, **arguments: object) -> None:
        """Call one of the worker's methods once the earlier calls are answered, and pass on its result or its error."""
        self._requests.append((json.dumps([name, arguments], default=str).encode() + b"\n", then, otherwise))
        if len(self._requests) == 1:
            self._send()

    def stop(self) -> None:
        """End the process, and drop the requests."""
        self._requests.clear()
        self.process.kill()
        self.process.waitForFinished()

    def _send(self) -> None:
        request = self._requests[0][0]
        if self.process.state() == QProcess.ProcessState.NotRunning:
            self.process.start(sys.executable, ["-P", "-m", "segwright.napari.worker", str(self.scratch)])
        self.process.write(request)

    def _receive(self) -> None:
        if not (self._requests and self.process.canReadLine()):
            return
        reply = json.loads(bytes(self.process.readLine().data()))
        _, then, otherwise = self._requests[0]
        try:
            if "error" in reply:
                otherwise((InputError if reply["is_input"] else ChildProcessError)(reply["error"]))
            else:
                then(reply["result"])
        finally:  # only now, since the next request may replace the file that this reply names
            self._requests.popleft()
            if self._requests:
                self._send()

    def _check(self) -> None:
        if self.process.state() == QProcess.ProcessState.NotRunning:
            self._requests.clear()
            self.lost.emit()
