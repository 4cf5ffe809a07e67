"""Show output in a Jupyter notebook, and replace it as a run proceeds."""

import sys
from typing import Any


def in_notebook() -> bool:
    """Return whether this is a notebook's kernel, without importing IPython, which a kernel has done already."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class Output:
    """One output of a cell, which each call of `show` replaces."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, forms: dict[str, Any]) -> None:
        """Display some content, given in one or more forms by their MIME type."""
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(forms, raw=True, display_id=True)
        else:
            self._handle.update(forms, raw=True)
