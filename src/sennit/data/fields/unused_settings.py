"""Settings that other settings leave without effect. They are warned of, since stored models may hold them."""

from collections.abc import Iterable, Iterator

from sennit.config.settings import as_list
from sennit.data.fields.media import MediaSettings
from sennit.errors import warn


def warn_of_unused(field: str, unused: Iterable[tuple[str, str]]) -> None:
    """`unused` holds each setting's key with the reason."""
    for key, reason in unused:
        message = f'`{key}` of field "{field}" is not used, because {reason}.'
        warn("setting-unused", message, "remove it, or change what keeps it from acting.")


def further_clips(settings: MediaSettings) -> Iterator[tuple[str, str]]:
    key = "path" if settings.path else "column"
    for at in range(1, len(as_list(getattr(settings, key)))):
        yield f"{key}[{at}]", "a field reads one clip for each row"
