"""Plain functions on images in height, width, channel order. They need the `image` extra."""

from feedline.errors import require

for _library in ("cv2", "fsspec", "PIL", "simplejpeg"):
    require(_library, "image")

from feedline.image.color import normalize  # noqa: E402
from feedline.image.geometry import center_crop, random_flip, translate  # noqa: E402
from feedline.image.loading import MAX_PIXELS, decode  # noqa: E402
from feedline.image.resizing import random_resized_crop, resize  # noqa: E402

__all__ = [
    "MAX_PIXELS",
    "center_crop",
    "decode",
    "normalize",
    "random_flip",
    "random_resized_crop",
    "resize",
    "translate",
]
