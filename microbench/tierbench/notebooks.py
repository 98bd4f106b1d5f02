"""Holds the hook that renders a result as HTML in a notebook.

Result classes may not import the renderer, which is in a higher layer, so `tierbench/__init__.py` sets it.
"""

from collections.abc import Callable
from typing import Any

cell_html: Callable[[Any], str]
