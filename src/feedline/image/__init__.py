"""Plain functions on images in height, width, channel order. They need the `image` extra."""

from feedline.errors import require

for _library in ("cv2", "fsspec", "PIL", "simplejpeg"):
    require(_library, "image")

from feedline.image.color import blur, color_jitter, grayscale, solarize  # noqa: E402
from feedline.image.geometry import center_crop, random_crop, random_flip, translate  # noqa: E402
from feedline.image.loading import MAX_PIXELS, decode  # noqa: E402
from feedline.image.mixing import cutmix, mixup, random_erase  # noqa: E402
from feedline.image.normalizing import normalize  # noqa: E402
from feedline.image.policies import rand_augment, trivial_augment  # noqa: E402
from feedline.image.resizing import random_resized_crop, resize  # noqa: E402
from feedline.image.viewing import grid  # noqa: E402
from feedline.image.warping import affine  # noqa: E402

__all__ = [
    "MAX_PIXELS",
    "affine",
    "blur",
    "center_crop",
    "color_jitter",
    "cutmix",
    "decode",
    "grayscale",
    "grid",
    "mixup",
    "normalize",
    "rand_augment",
    "random_crop",
    "random_erase",
    "random_flip",
    "random_resized_crop",
    "resize",
    "solarize",
    "translate",
    "trivial_augment",
]
