"""Each job on napari layers: it takes layers, and returns layers aligned with their source.

Nothing here needs Qt, and nothing is added to a viewer. Most functions take `planes`:
"this" for the displayed plane, "all" for each plane separately, and where a job works in 3-D,
"volume". A result's `metadata["note"]` says which planes were used.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
