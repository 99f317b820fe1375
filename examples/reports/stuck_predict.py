"""Stuck predict (tf.keras): `predict` on a Sequence with five worker processes hung in a fork of TensorFlow."""

import numpy as np
import tf_keras as keras

import feedline.keras


class Pairs(keras.utils.Sequence):
    def __len__(self):
        return 500

    def __getitem__(self, index):
        return np.array([[2 * index], [2 * index + 1]], np.float32)


model = keras.Sequential([keras.layers.Dense(1, input_shape=[1])])
model.layers[0].set_weights([np.array([[3.0]]), np.array([1.0])])

data = feedline.keras.dataset(Pairs())  # was: data = Pairs()

predictions = model.predict(data, workers=5, use_multiprocessing=True, steps=5, verbose=0)
print("predictions:", predictions.ravel().tolist())
