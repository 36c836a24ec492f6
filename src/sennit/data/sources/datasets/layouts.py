"""The sources of all well-known data sets, under one name."""

from sennit.data.sources.datasets.coco import CocoSource, KarpathySource
from sennit.data.sources.datasets.flickr import FlickrSource
from sennit.data.sources.datasets.mmf import MmfImdbSource
from sennit.data.sources.datasets.nlvr2 import Nlvr2Source
from sennit.data.sources.datasets.vqa import VqaSource

__all__ = ["CocoSource", "FlickrSource", "KarpathySource", "MmfImdbSource", "Nlvr2Source", "VqaSource"]
