"""A script, so that its classes are a script's own. Its argument is the package to check: keras or tf_keras."""

import gc
import importlib
import itertools
import os
import sys
import time
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

import feedline as fl
import feedline.keras

keras = importlib.import_module(sys.argv.pop(1))
LEGACY = keras.__name__ == "tf_keras"
keras_3_only = unittest.skipIf(LEGACY, "tf_keras lacks this")
tensorflow_only = unittest.skipIf(keras.backend.backend() != "tensorflow", "only this backend reads through tf.data")
one_backend = unittest.skipIf(not LEGACY and keras.backend.backend() != "jax", "the backend plays no part in it")

COLUMNS = ["number", "mark", "pid", "has_keras"]


def row(number, mark=0):
    return np.array([number, mark, os.getpid(), "keras" in sys.modules or "tf_keras" in sys.modules], np.float32)


def sample(number):
    return row(number), np.int32(number % 2)


def random_sample(number, rng):
    return row(number, rng.integers(1 << 20)), np.int32(0)


class Numbered(keras.utils.Sequence):
    """Batch i is one row that says i, and what the hooks have done so far."""

    def __init__(self, count, **options):
        super().__init__(**options)
        self.count, self.mark, self.hooks = count, 0, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return row(index, self.mark)[None], np.array([index % 2], np.int32)

    def on_epoch_begin(self):
        self.hooks.append("begin")
        self.mark += 100

    def on_epoch_end(self):
        self.hooks.append("end")
        self.mark += 1


class Log(keras.metrics.Metric):
    """Writes down the first row of each batch that reaches it, with its weight, on any backend."""

    def __init__(self):
        super().__init__(name="log")
        self.rows = self.add_weight(name="rows", shape=(64, 5), initializer="zeros")
        self.count = self.add_weight(name="count", shape=(), initializer="zeros")

    def update_state(self, labels, outputs, sample_weight=None):
        ops = sys.modules["tensorflow"].experimental.numpy if LEGACY else keras.ops
        weight = ops.ones([1], "float32") if sample_weight is None else ops.reshape(sample_weight, [-1])[:1]
        place = ops.where(ops.equal(ops.arange(64, dtype="float32"), self.count), ops.ones([64], "float32"), 0)
        self.rows.assign_add(place[:, None] * ops.concatenate([outputs[0], weight])[None])
        self.count.assign_add(1.0)

    def result(self):
        return self.count * 1

    def reset_state(self):
        self.rows.assign(np.zeros((64, 5), np.float32))
        self.count.assign(0.0)


class Seen(keras.callbacks.Callback):
    """For each epoch, the rows that the model was trained on and those that it was validated on."""

    def __init__(self, log, stop_after=None):
        super().__init__()
        self.log, self.stop_after, self.train, self.validation = log, stop_after, [], []

    def rows(self):
        getattr(self.model, "jax_state_sync", tuple)()
        return np.array(self.log.rows.numpy())[: int(self.log.count.numpy())].astype(int)

    def on_epoch_begin(self, epoch, logs=None):
        self.train.append(None)

    def on_train_batch_end(self, batch, logs=None):
        self.train[-1] = self.rows()
        self.model.stop_training = (len(self.train), batch + 1) == self.stop_after

    def on_test_end(self, logs=None):
        self.validation.append(self.rows())


def make_model(**options):
    """It gives its input back, and learns nothing."""
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, kernel_initializer="identity")])
    log = Log()
    model.compile(keras.optimizers.SGD(0.0), lambda y, p: p[:, 0] * 0, weighted_metrics=[log], **options)
    return model, log


MODEL, LOG = make_model()


def fit(data, stop_after=None, callbacks=(), **options):
    seen = Seen(LOG, stop_after)
    MODEL.fit(data, callbacks=[seen, *callbacks], verbose=0, **options)
    return seen


def predict(data, **options):
    return MODEL.predict(data, verbose=0, **options).astype(int)


def predict_in_vain(data):
    """On JAX, an error leaves the model without its weights."""
    keras.Sequential([keras.Input((4,)), keras.layers.Activation("linear")]).predict(data, verbose=0)


def column(epochs, name):
    return [rows[:, COLUMNS.index(name)].tolist() for rows in epochs]


def marks_of(pipeline, epochs, seed=0):
    with fl.Loader(pipeline, seed=seed, workers=0) as loader:
        return [[int(x[0, 1]) for x, _ in loader] for _ in range(epochs)]


def randomised(source):
    return source.random_map(random_sample).batch(1)


class Wrapped(unittest.TestCase):
    def test_each_batch_once_shuffled_with_validation_and_called_twice(self):
        train, validation = feedline.keras.dataset(Numbered(9)), feedline.keras.dataset(Numbered(3))
        for options in ({"epochs": 2}, {"initial_epoch": 5, "epochs": 7}):
            seen = fit(train, validation_data=validation, **options)
            first, second = column(seen.train, "number")
            self.assertEqual([sorted(first), sorted(second)], [list(range(9))] * 2)
            self.assertNotEqual(first, second)
            self.assertEqual(column(seen.validation, "number"), [[0, 1, 2]] * 2)

    def test_the_model_and_the_hooks_see_what_they_would_without_feedline(self):
        for count, options in [(5, {"shuffle": not LEGACY}), (1, {}), (2, {"shuffle": False})]:
            outcomes = []
            for wrap in (lambda data: data, feedline.keras.dataset):
                train, validation = Numbered(count), Numbered(2)
                seen = fit(wrap(train), validation_data=wrap(validation), epochs=3, **options)
                rows = [rows[:, :2].tolist() for rows in seen.train + seen.validation]
                outcomes.append((rows, train.hooks, validation.hooks))
            self.assertEqual(*outcomes)

    def test_steps_per_epoch_with_the_same_dataset_for_validation(self):
        data = feedline.keras.dataset(Numbered(6))
        seen = fit(data, validation_data=data, validation_steps=2, steps_per_epoch=3, epochs=3, shuffle=False)
        self.assertEqual(column(seen.train, "number"), [[0, 1, 2], [0, 1, 2] if LEGACY else [3, 4, 5], [0, 1, 2]])
        self.assertEqual(column(seen.validation, "number"), [[0, 1]] * 3)
        self.assertEqual(len({mark for [mark] in map(set, column(seen.train, "mark"))}), 3)

    def test_class_weight(self):
        seen = fit(feedline.keras.dataset(Numbered(4)), class_weight={0: 3.0, 1: 7.0}, shuffle=False)
        self.assertEqual(seen.train[0][:, -1].tolist(), [3, 7, 3, 7])

    def test_a_fit_that_stopped_early_leaves_the_next_one_whole(self):
        data = feedline.keras.dataset(Numbered(6))
        self.assertEqual(list(map(len, fit(data, stop_after=(2, 2), epochs=5).train)), [6, 2])
        self.assertEqual(sorted(*column(fit(data).train, "number")), list(range(6)))

    def test_a_callback_can_change_the_dataset_and_its_length(self):
        data = feedline.keras.dataset(Numbered(2))
        grow = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(data, "count", data.count + 2))
        seen = fit(data, callbacks=[grow], epochs=3, shuffle=False)
        self.assertEqual(column(seen.train, "number"), [list(range(count)) for count in (2, 4, 6)])

    def test_predict_and_evaluate_in_order_in_workers_without_keras(self):
        with feedline.keras.dataset(Numbered(20)) as data:
            rows = predict(data)
            self.assertEqual(rows[:, 0].tolist(), list(range(20)))
            self.assertEqual(predict(data, steps=3)[:, 0].tolist(), [0, 1, 2])
            self.assertEqual(MODEL.evaluate(data, verbose=0, return_dict=True)["log"], 20)
        self.assertNotIn(os.getpid(), rows[:, 2])
        self.assertEqual(set(rows[:, 3]), {0})

    @keras_3_only
    @one_backend
    def test_workers_are_the_datasets_own_unless_given(self):
        class Slow(Numbered):
            def __getitem__(self, index):
                Path(f"{self.folder}/{os.getpid()}").touch()
                while len(os.listdir(self.folder)) < self.company:
                    time.sleep(0.01)
                return super().__getitem__(index)

        for options, expected in [({}, 3), ({"workers": 1}, 1)]:
            data = Slow(12, workers=3)
            data.folder, data.company = f"pids{expected}", expected
            os.mkdir(data.folder)
            predict(feedline.keras.dataset(data, timeout=20, **options))
            self.assertEqual(len(os.listdir(data.folder)), expected)

    @keras_3_only
    def test_an_infinite_dataset_goes_on_and_sees_its_hooks(self):
        class Infinite(Numbered):
            num_batches = None

        seen = fit(feedline.keras.dataset(Infinite(0)), steps_per_epoch=3, epochs=3)
        self.assertEqual(column(seen.train, "number"), [[0, 1, 2], [3, 4, 5], [6, 7, 8]])
        first = seen.train[0][0, 1]
        self.assertEqual(column(seen.train, "mark"), [[first + 101 * epoch] * 3 for epoch in range(3)])

    def test_an_error_names_its_batch_and_line_or_is_skipped(self):
        class Faulty(Numbered):
            def __getitem__(self, index):
                if index == 7:
                    raise KeyError("no such thing")
                return super().__getitem__(index)

        with self.assertRaises(Exception) as caught:
            predict_in_vain(feedline.keras.dataset(Faulty(20)))
        text = "\n".join([str(caught.exception), *getattr(caught.exception, "__notes__", [])])
        for part in ("no such thing", "source(Faulty), on sample 7", "in __getitem__"):
            self.assertIn(part, text)
        data = feedline.keras.dataset(Faulty(9), max_errors=1)
        seen = fit(data, shuffle=False, epochs=2)
        self.assertEqual(column(seen.train, "number"), [[0, 1, 2, 3, 4, 5, 6, 8]] * 2)
        self.assertEqual([failure.sample for failure in data.errors], [7])

    @one_backend
    def test_it_still_acts_as_the_dataset(self):
        data = feedline.keras.dataset(Numbered(5))
        self.assertIsInstance(data, keras.utils.Sequence)
        self.assertEqual((len(data), data.count), (5, 5))
        self.assertEqual([data[index][0][0, 0] for index in (3, 0, 1, 2, 2, -1)], [3, 0, 1, 2, 2, 4])
        self.assertEqual([x[0, 0] for x, _ in data], list(range(5)))
        data.on_epoch_end()
        self.assertEqual(data[0][0][0, 1], 1)
        self.assertRaises(IndexError, data.__getitem__, 5)

    @one_backend
    def test_set_epoch_reaches_a_dataset_that_has_its_own(self):
        class Staged(Numbered):
            def set_epoch(self, epoch):
                self.mark = epoch

        data = feedline.keras.dataset(Staged(1))
        data.set_epoch(7)
        self.assertEqual(data[0][0][0, 1], 7)

    def test_a_dropped_dataset_leaves_no_process(self):
        predict(feedline.keras.dataset(Numbered(500)), steps=2)
        deadline = time.monotonic() + 20
        while psutil.Process().children():
            self.assertLess(time.monotonic(), deadline)
            gc.collect()
            time.sleep(0.05)

    def test_other_input_is_refused_with_a_remedy(self):
        self.assertRaisesRegex(TypeError, "fl.stream", feedline.keras.dataset, iter([]))
        self.assertRaisesRegex(TypeError, "fl.arrays", feedline.keras.dataset, np.zeros(3))


class Pipelines(unittest.TestCase):
    def test_each_epoch_is_the_loaders_next_whatever_keras_peeks_at(self):
        for count in (1, 2, 5):
            pipeline = randomised(fl.source(range(count)).shuffle())
            expected = marks_of(pipeline, 5)
            data, (model, log) = feedline.keras.dataset(pipeline, seed=0), make_model() if count == 1 else (MODEL, LOG)
            model.fit(data, epochs=2, shuffle=False, verbose=0, callbacks=[seen := Seen(log)])
            self.assertEqual(column(seen.train, "mark"), expected[:2])
            self.assertEqual([predict(data)[:, 1].tolist() for _ in range(2)], expected[2:4])
            self.assertEqual(sorted(*column(fit(data).train, "mark")), sorted(expected[4]))
            data.set_epoch(1)
            self.assertEqual(predict(data)[:, 1].tolist(), expected[1])

    def test_a_resumed_fit_has_the_order_and_the_draws_of_the_unbroken_one(self):
        pipeline, states = randomised(fl.source(range(9))), []
        data, resumed = (feedline.keras.dataset(pipeline, workers=0) for _ in range(2))
        save = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: states.append(data.state_dict()))
        unbroken = column(fit(data, epochs=3, callbacks=[save]).train, "mark")
        resumed.load_state_dict(states[0])
        self.assertEqual(column(fit(resumed, initial_epoch=1, epochs=3).train, "mark"), unbroken[1:])
        self.assertFalse(hasattr(feedline.keras.dataset(Numbered(1)), "state_dict"))

    def test_a_stream_is_read_once_for_each_epoch(self):
        def numbers():
            with open("opened", "a") as file:
                file.write("x")
            yield from range(7)

        for length in (None, 7):
            Path("opened").write_text("")
            data = feedline.keras.dataset(fl.stream(numbers, length=length).map(sample).batch(1))
            model, log = (MODEL, LOG) if length else make_model()
            model.fit(data, epochs=3, class_weight={0: 2.0, 1: 5.0}, verbose=0, callbacks=[seen := Seen(log)])
            self.assertEqual(column(seen.train, "number"), [list(range(7))] * 3)
            self.assertEqual(seen.train[2][:3, -1].tolist(), [2, 5, 2])
            self.assertEqual(predict(data)[:, 0].tolist(), list(range(7)))
            self.assertEqual(Path("opened").read_text(), "x" * 4)

    def test_epochs_of_different_lengths_are_whole(self):
        pipeline = fl.source(range(30)).random_map(random_sample).filter(lambda pair: pair[0][1] % 2).batch(1)
        expected = marks_of(pipeline, 5, seed=7)
        self.assertGreater(max(map(len, expected)), len(expected[0]) + 1)
        data = feedline.keras.dataset(pipeline, seed=7)
        self.assertEqual(column(fit(data, epochs=5).train, "mark"), expected)

    def test_an_endless_pipeline_goes_on_from_epoch_to_epoch(self):
        for source in (fl.source(range(4)), fl.stream(lambda: range(4))):
            seen = fit(feedline.keras.dataset(source.repeat().map(sample).batch(1)), steps_per_epoch=3, epochs=3)
            self.assertEqual(column(seen.train, "number"), [[0, 1, 2], [3, 0, 1], [2, 3, 0]])

    def test_a_stream_longer_than_its_length_is_an_error(self):
        data = feedline.keras.dataset(fl.stream(lambda: range(9), length=8).map(sample).batch(1))
        self.assertRaisesRegex(Exception, "more than the 8 elements", predict_in_vain, data)

    def test_several_steps_in_one_execution(self):
        model, log = make_model(steps_per_execution=3)
        data = feedline.keras.dataset(fl.source(range(7)).map(sample).batch(1))
        model.fit(data, epochs=2, shuffle=False, verbose=0, callbacks=[seen := Seen(log)])
        self.assertEqual(column(seen.train, "number"), [list(range(7))] * 2)

    def test_padded_batches_may_change_shape_late(self):
        model = keras.Sequential([keras.Input((None, 1)), keras.layers.GlobalMaxPooling1D()])
        lengths = [2] * 12 + [5, 2]
        pipeline = fl.stream(lambda: lengths).map(lambda length: np.full((length, 1), length, np.float32))
        predictions = model.predict(feedline.keras.dataset(pipeline.batch(1, pad=0)), verbose=0)
        self.assertEqual(predictions.ravel().tolist(), lengths)

    @tensorflow_only
    def test_text_and_bytes_arrive_whole(self):
        tf = sys.modules["tensorflow"]
        lengths = keras.layers.Lambda(tf.strings.length, output_shape=())
        model = keras.Sequential([keras.Input((), dtype="string"), lengths])
        for texts in ([b"a\0\0", b"", b"\0"], ["é\0", "", "a"]):
            predictions = model.predict(feedline.keras.dataset(fl.source(texts).batch(2)), verbose=0)
            self.assertEqual(predictions.tolist(), [3, 0, 1])

    @one_backend
    def test_a_sharded_pipeline_gives_each_rank_its_part(self):
        for source in (fl.source(range(7)).shuffle(), fl.stream(lambda: range(7))):
            parts = [source.shard(rank, 2, tail="keep").map(sample).batch(1) for rank in range(2)]
            seen = [column(fit(feedline.keras.dataset(part, seed=0)).train, "number")[0] for part in parts]
            self.assertEqual((list(map(len, seen)), sorted(itertools.chain(*seen))), ([4, 3], list(range(7))))

    @keras_3_only
    def test_a_distribution_deals_batches_only_if_the_pipeline_has_not(self):
        from keras.src.trainers.data_adapters import py_dataset_adapter

        second_of_two = mock.Mock(auto_shard_dataset=True, num_data_shards=2, data_shard_id=1)
        with mock.patch.object(py_dataset_adapter, "distribution_lib", mock.Mock(distribution=lambda: second_of_two)):
            for source in (fl.source(range(6)), fl.stream(lambda: range(6))):
                for part in (source, source.shard(1, 2, tail="drop")):
                    rows = predict(feedline.keras.dataset(part.map(sample).batch(1), workers=0))
                    self.assertEqual(rows[:, 0].tolist(), [1, 3, 5])
            unseeded = feedline.keras.dataset(fl.source(range(6)).shuffle().map(sample).batch(1))
            self.assertRaisesRegex(ValueError, "same seed", predict_in_vain, unseeded)

    @tensorflow_only
    def test_a_strategy_does_not_shard_a_sharded_pipeline_again(self):
        tf = sys.modules["tensorflow"]
        data = feedline.keras.dataset(fl.source(range(4)).shard(0, 2, tail="drop").map(sample).batch(1), workers=0)
        strategy = type(tf.distribute.get_strategy())
        with mock.patch.object(strategy, "experimental_distribute_dataset", side_effect=lambda x, **_: x) as distribute:
            self.assertEqual(predict(data)[:, 0].tolist(), [0, 2])
        policy = distribute.call_args.args[0].options().experimental_distribute.auto_shard_policy
        self.assertEqual(policy, tf.data.experimental.AutoShardPolicy.OFF)

    def test_large_batches_are_not_recycled_under_the_backend(self):
        model = keras.Sequential([keras.Input((1 << 16, 1)), keras.layers.GlobalAveragePooling1D()])
        pipeline = fl.source(range(120)).map(lambda number: np.full((1 << 16, 1), number, np.float32)).batch(2)
        predictions = model.predict(feedline.keras.dataset(pipeline, prefetch_bytes=1), verbose=0)
        self.assertEqual(predictions.ravel().tolist(), list(range(120)))


if __name__ == "__main__":
    unittest.main(warnings="ignore")
