"""The `ensemble` section of a config."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from sennit.config.settings import Settings, as_list

MemberName = Literal["kernel", "linear", "forest", "boosting"]


class EnsembleSettings(Settings):
    members: Annotated[list[MemberName], BeforeValidator(as_list), Field(min_length=1)] | None = None
    """Of `kernel`, `linear`, `forest` and `boosting`. Unless stated all, with trees only for a table's columns."""
    folds: Annotated[int, Field(ge=2, le=50)] = 5
    """Of the cross-validation that weighs the members."""
    max_rows: Annotated[int, Field(ge=100)] = 50_000
    """The members learn from a sample of this many training rows, at most."""
    refit: bool = False
    """Once val is scored, fit the members again with its rows too. For a val that is a share of train."""
