"""One output in a notebook, which is replaced as a run goes on."""

import sys
from typing import Any


def in_notebook() -> bool:
    """IPython is never imported for this: a notebook has done so already."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class Output:
    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, forms: dict[str, Any]) -> None:
        """By MIME type."""
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(forms, raw=True, display_id=True)
        else:
            self._handle.update(forms, raw=True)
