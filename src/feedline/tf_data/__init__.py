"""Turns passes into `tf.data` datasets. Both `feedline.keras` and `feedline.tensorflow` build on this."""
