"""Finds the line of a user's own code that an exception came from."""

import site
import sysconfig
import traceback
from pathlib import Path

from sennit.errors import Place
from sennit.files import display

_PACKAGE = Path(__file__).parent.parent


def raised_at(error: BaseException) -> Place | None:
    """Returns the innermost line along the chain of causes that is not of sennit, Python or an installed package."""
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    not_the_users = [_PACKAGE, *map(Path, installed)]
    place = None
    for cause in _chain(error):
        for frame, line in traceback.walk_tb(cause.__traceback__):
            file = Path(frame.f_code.co_filename)
            if file.suffix == ".py" and not any(file.is_relative_to(folder) for folder in not_the_users):
                place = Place(display(file), line)
    return place


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    return chain
