"""Plain functions that give frames of a video as uint8 RGB arrays. They need the `video` extra."""

from feedline.errors import require

for _library in ("av", "cv2", "fsspec", "PIL", "simplejpeg"):
    require(_library, "video")

from feedline.video.clips import MAX_CLIP_PIXELS, Info, frames, info, random_clip  # noqa: E402
from feedline.video.timeline import MAX_FRAMES, MAX_PIXELS, MAX_SECONDS  # noqa: E402

__all__ = ["MAX_CLIP_PIXELS", "MAX_FRAMES", "MAX_PIXELS", "MAX_SECONDS", "Info", "frames", "info", "random_clip"]
