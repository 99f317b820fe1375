"""Mixed-up leaves (TensorFlow): in a parallel map, a leaf of a nested ExtensionType sometimes had a sibling's shape."""

import tensorflow as tf

import feedline.tensorflow


class Inner(tf.experimental.ExtensionType):
    weight: tf.Tensor


class Outer(tf.experimental.ExtensionType):
    left: tf.Tensor
    right: tf.Tensor
    inner: Inner


def make(number):
    def filled(shape, dtype, offset):
        return tf.zeros(shape, dtype) + tf.cast(number + offset, dtype)

    return Outer(filled((2, 5), tf.float16, 0), filled((2, 6), tf.float32, 100), Inner(filled((2, 1), tf.float16, 200)))


numbers = tf.data.Dataset.range(20)

# was: dataset = numbers.map(lambda number: tf.py_function(make, [number], outer_spec), num_parallel_calls=10)
dataset = feedline.tensorflow.map(numbers, make, workers=10)

for _ in range(3):
    for outer in dataset:
        leaves = outer.left, outer.right, outer.inner.weight
        described = [(leaf.dtype.name, tuple(leaf.shape), *set(leaf.numpy().ravel().tolist())) for leaf in leaves]
        print("element:", (type(outer) is Outer, type(outer.inner) is Inner, *described))
