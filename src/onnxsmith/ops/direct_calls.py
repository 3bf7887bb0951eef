"""Where an operator call goes when no back end is active.

It is computed at once, by the eager back end. That is written in operators itself, so operators
cannot import it: the package's `__init__` sets the handler.
"""

from collections.abc import Callable, Sequence

# Takes the arguments of `Backend.call`, and returns the outputs.
handler: Callable[..., Sequence[object]]
