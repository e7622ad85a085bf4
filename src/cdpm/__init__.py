"""Person re-identification for edge devices."""

from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.gallery.gallery import Gallery
from cdpm.runtime.gallery.records import Entry, Match, Person, PersonMatch
from cdpm.runtime.tracking.reidentifier import ReIdentifier

__all__ = [
    "CdpmError",
    "Embedder",
    "Entry",
    "Gallery",
    "Match",
    "Person",
    "PersonMatch",
    "ReIdentifier",
]
__version__ = "0.6.0"
