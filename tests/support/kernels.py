"""A real kernel, driven as a front end drives it."""

import contextlib
import os
import sys
from dataclasses import dataclass, field

from jupyter_client import KernelManager

from tools.book.chapters import ROOT

PYTHON = "BACKWARD_TWICE_KERNEL"  # another interpreter, for the kernel alone


@dataclass
class Ran:
    number: int = 0
    error: str = ""
    text: str = ""  # all that it printed or showed, on one line
    html: str = ""
    new_cells: list[str] = field(default_factory=list)


class Kernel:
    def __init__(self, client):
        self._client = client

    def run(self, source, *, is_typed=True):
        ran = Ran()

        def note(message):
            content = message["content"]
            data = content.get("data", {})
            ran.text += f" {content.get('text', '')} {data.get('text/plain', '')}"
            ran.html += data.get("text/html", "")
            ran.error = content.get("evalue", ran.error)

        reply = self._client.execute_interactive(
            source, store_history=is_typed, timeout=120, stop_on_error=False, output_hook=note
        )["content"]
        ran.number, ran.text = reply["execution_count"], " ".join(ran.text.split())
        ran.new_cells = [each["text"] for each in reply.get("payload", ())]
        return ran

    def check(self, source):
        """Runs a test's own code, which is no cell of the notebook."""
        ran = self.run(source, is_typed=False)
        assert not ran.error and "Error" not in ran.text, ran
        return ran.text

    def crash(self, cells, *, has_extension=True):
        """The last cell must be the one that fails."""
        for source in ["%load_ext backward_twice"] * has_extension + cells[:-1]:
            assert not (ran := self.run(source)).error, ran
        ran = self.run(cells[-1])
        assert "a second time" in ran.error, ran
        return ran

    def choose(self, answer=1):
        ran = self.run(f"import backward_twice as bt\nbt.fix({answer})")
        assert len(ran.new_cells) == 1, ran
        return ran.new_cells[0]


@contextlib.contextmanager
def started(folder, python=None):
    manager = KernelManager()
    manager.kernel_spec.argv[0] = str(python or os.environ.get(PYTHON, sys.executable))
    manager.start_kernel(cwd=folder, env={**os.environ, "PYTHONPATH": str(ROOT / "src")})
    client = manager.blocking_client()
    client.start_channels()
    try:
        client.wait_for_ready(60)
        yield Kernel(client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
