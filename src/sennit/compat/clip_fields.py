"""The public fields for sound and video, apart from the others because they load FFmpeg."""

from sennit.compat.field import Field
from sennit.data.fields.clips.audio import AudioField as CoreAudioField
from sennit.data.fields.clips.video import VideoField as CoreVideoField


class AudioField(CoreAudioField, Field):
    __doc__ = CoreAudioField.__doc__


class VideoField(CoreVideoField, Field):
    __doc__ = CoreVideoField.__doc__
