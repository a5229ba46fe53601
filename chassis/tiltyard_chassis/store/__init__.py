"""Where artifacts live."""

from tiltyard_chassis.store.base import Store, StoredFile, Upload
from tiltyard_chassis.store.folder import FolderStore

__all__ = ["FolderStore", "Store", "StoredFile", "Upload"]
