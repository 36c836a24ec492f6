"""What video and audio fields share: the stretch of a clip that a sample stands for."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import pydantic

from sennit.data.columns import as_text
from sennit.data.fields.base import Field, FieldSettings
from sennit.data.fields.media import MediaField, MediaSettings
from sennit.data.io.media import Media
from sennit.data.sample import Sample
from sennit.errors import BadSample, ConfigError, quote, warn

_SHARED = ("start", "end", "seconds")
_ROUNDING, _SHARE_OF_ROUNDING = 1.0, 0.05
"""By this many seconds, or this share of a segment, an end may pass the clip's without a word."""
_TIMES_FIX = "correct the row's start and end, which are in seconds or h:mm:ss, and check that the file is whole."


class WindowSettings(MediaSettings):
    start: str | None = None
    """The column that says where the sample starts, in seconds or as h:mm:ss."""
    end: str | None = None
    """The column that says where it ends."""
    seconds: Annotated[float, pydantic.Field(gt=0)] | None = None
    """Take only this much: a random stretch in training, the middle otherwise."""


class TimedField(MediaField):
    Settings: ClassVar[type[FieldSettings]] = WindowSettings
    settings: WindowSettings

    _has_told_of_a_cut = False

    def segment_columns(self) -> list[str]:
        return [column for column in (self.settings.start, self.settings.end) if column]

    def columns(self) -> list[str]:
        return super().columns() + self.segment_columns()

    def media(self, sample: Sample) -> Media:
        return Media.of(self.values(sample)[0], sample.folder)

    def values(self, sample: Sample) -> list[Any]:
        return super().values(sample)[:1] if self.settings.path else [sample[self.columns()[0]]]

    @property
    def can_share_files(self) -> bool:
        return bool(self.settings.start or self.settings.end)

    @property
    def clip_source(self) -> str | list[str]:
        """The path or column that names the clip, which is the same for fields that read one clip."""
        return self.settings.path or self.columns()[0]

    def link(self, fields: Mapping[str, Field]) -> None:
        for other in fields.values():
            if isinstance(other, TimedField) and other.clip_source == self.clip_source:
                stated = {key: value for key in _SHARED if (value := getattr(other.settings, key)) is not None}
                if clash := [key for key in stated if getattr(self.settings, key) not in (None, stated[key])]:
                    message = f'fields "{self.name}" and "{other.name}" read one clip, but differ in `{clash[0]}`.'
                    raise ConfigError("config-value", message, "state it for one of them; it then holds for both.")
                self.settings = self.settings.changed(**stated)

    def window(self, sample: Sample, media: Media, duration: float) -> tuple[float, float]:
        """Returns the seconds that a sample takes of a clip. A row's end that lies past the clip's is cut to it."""
        start, stated_end = _seconds(sample, self.settings.start, 0), _seconds(sample, self.settings.end, duration)
        end = min(stated_end, duration)
        if not 0 <= start < end:
            until = f" to {stated_end:g} s" if self.settings.end else ""
            message = f"{media} lasts {duration:.2f} s, and has nothing from {start:g} s{until}."
            raise BadSample("clip-window", message, _TIMES_FIX)
        if stated_end - end > max(_ROUNDING, _SHARE_OF_ROUNDING * (end - start)) and not self._has_told_of_a_cut:
            self._has_told_of_a_cut = True
            message = (
                f"{media} lasts {duration:.2f} s, so the segment from {start:g} s to {stated_end:g} s is cut short."
            )
            warn("clip-window", f"{message} Other rows may be too.", _TIMES_FIX, sample.place)
        seconds = self.settings.seconds or end - start
        spare = end - start - seconds
        if spare <= 0:
            return start, end
        # Keyed on no field's name, so that picture and sound get the same stretch.
        start += spare * (sample.rng("window").random() if sample.training else 0.5)
        return start, start + seconds

    def _times(self, sample: Sample) -> str:
        return f"{_seconds(sample, self.settings.start, 0)}-{_seconds(sample, self.settings.end, 0)}"

    def identity(self, sample: Sample) -> str:
        name = self.media(sample).name()
        return f"{name}:{self._times(sample)}" if self.settings.start or self.settings.end else name

    def version(self, sample: Sample) -> str | None:
        is_random = sample.training and (self.settings.seconds or getattr(self.settings, "augment", None))
        return None if is_random else f"{self.media(sample).version()}:{self._times(sample)}"

    def content(self, sample: Sample) -> str:
        return f"{self.media(sample).content()}:{self._times(sample)}"


def _seconds(sample: Sample, column: str | None, otherwise: float) -> float:
    if not column or not (text := as_text(sample[column])):
        return otherwise
    if ":" not in text:
        return sample.source.number_in(sample[column], column)
    try:  # A clock has no thousands, so the comma of a subtitle's 0:01:02,500 is a decimal mark.
        return sum(float(part) * 60**at for at, part in enumerate(reversed(text.replace(",", ".").split(":"))))
    except ValueError:
        message = f"column {quote(column)} is {quote(text)}, which is no time."
        raise BadSample("cell-type", message, "write seconds as 12.5, or as 0:00:12.5.") from None
