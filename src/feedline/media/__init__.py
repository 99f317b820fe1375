"""What `image`, `audio` and `video` share: opening a file, checking that it is whole, and FFmpeg's settings."""
