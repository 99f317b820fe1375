"""Feeds `fit`, `evaluate` and `predict`, for Keras 3 on any backend and for tf_keras."""

from feedline.keras.wrapping import dataset

__all__ = ["dataset"]
