"""What to change when the model waits for its data."""

from collections.abc import Iterator

from sennit.data.fields.base import Field
from sennit.data.fields.encoded import EncodedField
from sennit.data.loading.prefetcher import Prefetcher
from sennit.processes import cores_of_rank


def slowest_part(prefetcher: Prefetcher) -> tuple[str, str]:
    """Says what takes most of the loader's time, and which settings would help."""
    samples = prefetcher.samples
    name = max(samples.seconds, key=samples.seconds.__getitem__, default="")
    share = samples.seconds[name] / (sum(samples.seconds.values()) or 1)
    field = samples.variants[0].get(name)
    fixes = list(_for_field(field, f"data.fields.{name}") if field else _for_source(prefetcher))
    if prefetcher.workers < (cores := cores_of_rank()):
        fixes.append(f"raise data.workers from {prefetcher.workers} to {cores}")
    part = f'the field "{name}"' if field else "reading the rows"
    return f"{part} takes {share:.0%} of the loader's time", ", or ".join(fixes or ["use a machine with more cores"])


def _for_source(prefetcher: Prefetcher) -> Iterator[str]:
    samples = prefetcher.samples
    if samples.stream and prefetcher.world_size > 1 and not samples.settings[0].interleave:
        yield "set data.train.interleave, so that the ranks divide the files"
    elif all(source.threadsafe for source in samples.sources):
        yield "copy the files to a local disk"
    else:
        yield "make your data set's __getitem__ faster"


def _for_field(field: Field, key: str) -> Iterator[str]:
    inner = field.inner if isinstance(field, EncodedField) else field
    settings = dict(inner.settings)
    if isinstance(field, EncodedField):
        changing = [name for name in ("augment", "transform") if settings.get(name)]
        if changing:
            yield f"remove {key}.{changing[0]}, so that the frozen encoder sees each input only once"
        else:
            yield "wait for the second epoch, in which the frozen encoder's features come from the cache"
        return
    if settings.get("transform") or settings.get("processor"):
        yield f"replace {key}.{'transform' if settings.get('transform') else 'processor'} with `size` and `augment`"
    if settings.get("cache") is False:
        yield f"set {key}.cache=true"
    elif "crop" in settings.get("augment", ()) and settings.get("presize", 0) is None and not settings.get("resize"):
        yield f"set {key}.presize to a little over its size"
    if inner.modality == "video":
        yield f"lower {key}.frames, or encode the clips smaller and with more keyframes"
