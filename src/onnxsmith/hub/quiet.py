"""Keeping transformers and diffusers from printing."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType

import transformers


@contextmanager
def quietly(library: ModuleType = transformers) -> Iterator[None]:
    """Without the progress bars and advice of the library and the hub's client."""
    logging = library.logging
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", message=r"(?!\[[a-z-]+\]: )")  # ours start with a code
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
