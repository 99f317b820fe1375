"""Can't pickle (tf.keras, Windows): a Sequence that holds a decorated function couldn't be sent to eight processes."""

import numpy as np
import tf_keras as keras

import feedline.keras


def in_float32(function):
    def wrapper(images):  # a local closure, which the standard pickler refuses
        return function(images.astype(np.float32))

    return wrapper


@in_float32
def preprocess(images):
    return images / 2 - 1


class Images(keras.utils.Sequence):
    def __init__(self, images, preprocessing_function):
        self.images, self.preprocessing_function = images, preprocessing_function

    def __len__(self):
        return len(self.images) // 4

    def __getitem__(self, index):
        return self.preprocessing_function(self.images[4 * index : 4 * index + 4])


images = np.stack([np.full((32, 32, 3), shade, np.uint8) for shade in range(64)])
model = keras.Sequential([keras.layers.GlobalMaxPooling2D(input_shape=(32, 32, 3))])

data = feedline.keras.dataset(Images(images, preprocess), workers=8)  # was: data = Images(images, preprocess)

predictions = model.predict(data, workers=8, use_multiprocessing=True, verbose=0)
print("predictions:", predictions[:, 0].tolist())
