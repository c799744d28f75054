"""Labels from lists of shots, for any source."""

from frnn.sources.labels.labelled import label_from_lists

__all__ = ["label_from_lists"]
