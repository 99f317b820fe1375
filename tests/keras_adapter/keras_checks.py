"""A script, so that its classes are a script's own. Its argument is the package to check: keras or tf_keras."""

import functools
import gc
import importlib
import itertools
import os
import random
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
VERSION = tuple(map(int, keras.__version__.split(".")[:2]))
since_3_16 = unittest.skipIf(VERSION < (3, 16), "older releases lack this")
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


def joined(lists):
    return list(itertools.chain(*lists))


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
        for count, options in [(5, {"shuffle": VERSION >= (3, 16)}), (1, {}), (2, {"shuffle": False})]:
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

    def test_wrapping_takes_no_draw_from_numpy_and_yet_follows_its_seed(self):
        runs = []
        for seed in (0, 0, 1):
            np.random.seed(seed)
            runs.append([feedline.keras.dataset(Numbered(2)).reader.seed for _ in range(2)])
            self.assertEqual(np.random.randn(3).tolist(), np.random.RandomState(seed).randn(3).tolist())
        self.assertEqual(runs[0], runs[1])
        self.assertEqual(len({*runs[0], *runs[2]}), 4)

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
    @keras_3_only
    def test_a_bare_one_is_refused_with_what_to_write(self):
        pipeline = fl.source(range(4)).map(sample).batch(2)
        for call in (MODEL.fit, MODEL.predict):
            self.assertRaisesRegex(AttributeError, r"feedline.keras.dataset\(pipeline\)", call, pipeline, verbose=0)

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

    @unittest.skipIf(VERSION == (3, 6), "it drops the last steps on TensorFlow, and refuses this on torch")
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

    @since_3_16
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

    @tensorflow_only
    def test_each_worker_of_a_strategy_gets_all_of_its_own_part(self):
        def as_one_of_two_workers(dataset, **_):
            return dataset.unbatch().batch(1)

        strategy = type(sys.modules["tensorflow"].distribute.get_strategy())
        part = fl.source(range(12)).shard(0, 2, tail="drop").map(sample)
        with (
            mock.patch.object(strategy, "experimental_distribute_dataset", side_effect=as_one_of_two_workers),
            mock.patch("feedline.tf_data.bridge.steps_per_batch", return_value=2),
        ):
            whole = fit(feedline.keras.dataset(part.batch(2), workers=0), shuffle=False)
            endless = fit(feedline.keras.dataset(part.repeat().batch(2), workers=0), steps_per_epoch=2, epochs=2)
            tf_data = fit(importlib.import_module("feedline.tensorflow").dataset(part.batch(2), workers=0), epochs=2)
        self.assertEqual(column(whole.train, "number"), [[0, 2, 4, 6, 8, 10]])
        self.assertEqual(column(tf_data.train, "number"), [[0, 2, 4, 6, 8, 10]] * 2)
        self.assertEqual(column(endless.train, "number"), [[0, 2], [4, 6]])

    def test_large_batches_are_not_recycled_under_the_backend(self):
        model = keras.Sequential([keras.Input((1 << 16, 1)), keras.layers.GlobalAveragePooling1D()])
        pipeline = fl.source(range(120)).map(lambda number: np.full((1 << 16, 1), number, np.float32)).batch(2)
        predictions = model.predict(feedline.keras.dataset(pipeline, prefetch_bytes=1), verbose=0)
        self.assertEqual(predictions.ravel().tolist(), list(range(120)))

    def test_a_skipped_sample_only_shortens_its_batch(self):
        def load(number):
            return row(number // (number != 3))

        for source in (fl.source(range(10)), fl.stream(lambda: range(10))):
            data = feedline.keras.dataset(source.map(load).batch(4), max_errors=1, workers=0)
            self.assertEqual(predict(data)[:, 0].tolist(), [0, 1, 2, 4, 5, 6, 7, 8, 9])

    @one_backend
    def test_setup_runs_in_the_workers(self):
        pipeline = fl.source(range(2)).map(lambda number: row(number, int(os.environ["MARK"]))).batch(1)
        data = feedline.keras.dataset(pipeline, workers=1, setup=lambda: os.environ.update(MARK="5"))
        self.assertEqual(predict(data)[:, 1].tolist(), [5, 5])

    @unittest.skipUnless(LEGACY or VERSION >= (3, 15), "their adapt takes no PyDataset")
    def test_adapt_needs_no_length(self):
        rows = np.arange(10, dtype=np.float32)[:, None]
        for source in (fl.arrays(rows), fl.arrays(rows).filter(lambda _: True), fl.stream(lambda: rows)):
            layer = keras.layers.Normalization()
            layer.build((None, 1))
            layer.adapt(feedline.keras.dataset(source.batch(4), workers=0))
            self.assertAlmostEqual(float(np.ravel(layer.mean)[0]), 4.5, places=5)

    @keras_3_only
    @one_backend
    def test_a_private_name_that_has_moved_is_an_error_that_names_the_release(self):
        from keras.src.trainers.epoch_iterator import EpochIterator

        moved = property(mock.Mock(side_effect=AttributeError), mock.Mock())
        with mock.patch.object(EpochIterator, "_num_batches", moved, create=True):
            data = feedline.keras.dataset(Numbered(2), workers=0)
            self.assertRaisesRegex(fl.FeedlineError, f"_num_batches.*{keras.__version__}", predict_in_vain, data)


class Resumed(unittest.TestCase):
    """The oracle is the unbroken run, which `Pipelines` compares with a loader."""

    def runs(self, make, resume_at, epochs, **options):
        whole = fit(make(), epochs=epochs, **options).train
        resumed = fit(make(), initial_epoch=resume_at, epochs=epochs, **options).train
        self.assertEqual(
            [rows[:, :2].tolist() for rows in resumed], [rows[:, :2].tolist() for rows in whole[resume_at:]]
        )
        return whole

    def maker(self, source):
        return lambda: feedline.keras.dataset(randomised(source), seed=0, workers=0)

    def test_initial_epoch(self):
        for source in (fl.source(range(5)).shuffle(), fl.stream(lambda: range(5))):
            whole = self.runs(self.maker(source), 2, 4)
            self.assertEqual(len({mark for marks in column(whole, "mark") for mark in marks}), 20)

    def test_an_endless_pipeline_goes_on_at_its_step(self):
        numbers = fl.source(range(5))
        for source in (numbers.shuffle(), fl.stream(lambda: range(5)), numbers.filter(bool)):
            whole = self.runs(self.maker(source.repeat()), 2, 4, steps_per_epoch=3)
            [expected] = marks_of(randomised(source.repeat()).take(12), 1)
            self.assertEqual(joined(column(whole, "mark")), expected)

    @keras_3_only
    def test_a_pass_that_spans_epochs(self):
        for count, lengths in [(5, [2, 2, 1, 2, 2]), (4, [2] * 5)]:
            for source in (fl.source(range(count)), fl.stream(functools.partial(range, count))):
                for resume_at in (2, 4):
                    whole = self.runs(self.maker(source), resume_at, 5, steps_per_epoch=2)
                    self.assertEqual(list(map(len, whole)), lengths)

    def test_a_wrapped_dataset_goes_on_with_its_order_and_its_draws(self):
        class Drawing(Numbered):
            def __getitem__(self, index):
                return row(index, np.random.randint(1 << 20))[None], np.zeros(1, np.int32)

        class Endless(Drawing):
            num_batches = None

        def make(kind=Drawing):
            random.seed(0)
            return feedline.keras.dataset(kind(6), seed=0, workers=0)

        MODEL.fit(make(), verbose=0)  # tracing may draw from Python's generator
        self.runs(make, 2, 3)
        self.runs(make, 1, 3, steps_per_epoch=4)
        if not LEGACY:
            self.runs(lambda: make(Endless), 2, 3, steps_per_epoch=4)

    def test_validation_follows_too(self):
        make = self.maker(fl.source(range(3)))
        whole = fit(make(), validation_data=make(), epochs=3).validation
        resumed = fit(make(), validation_data=make(), initial_epoch=1, epochs=3).validation
        self.assertEqual(column(whole, "mark"), marks_of(randomised(fl.source(range(3))), 3))
        self.assertEqual(column(resumed, "mark"), column(whole[1:], "mark"))

    def test_validation_that_skips_epochs_follows(self):
        make = self.maker(fl.source(range(3)))
        for frequency in (2, [1, 2, 4]):
            options = {"epochs": 4, "validation_freq": frequency}
            whole = fit(make(), validation_data=make(), **options).validation
            resumed = fit(make(), validation_data=make(), initial_epoch=2, **options).validation
            self.assertEqual(column(resumed, "mark")[-1], column(whole, "mark")[-1])

    def test_a_tf_data_dataset_follows(self):
        from feedline.tensorflow import dataset

        pipeline = randomised(fl.source(range(3)))
        expected = marks_of(pipeline, 3)
        for derived in (lambda data: data, lambda data: data.prefetch(1)):
            for first in (0, 2):
                train, validation = (derived(dataset(pipeline, seed=0, workers=0)) for _ in range(2))
                seen = fit(train, validation_data=validation, initial_epoch=first, epochs=3)
                self.assertEqual(column(seen.train, "mark"), expected[first:])
                self.assertEqual(column(seen.validation, "mark"), expected[first:])

    def test_a_state_gives_the_seed_and_fit_the_place(self):
        pipeline, states = randomised(fl.source(range(5)).repeat()), []
        data, resumed = (feedline.keras.dataset(pipeline, workers=0) for _ in range(2))
        save = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: states.append(data.state_dict()))
        whole = fit(data, epochs=3, steps_per_epoch=2, callbacks=[save]).train
        resumed.load_state_dict(states[1])
        rest = fit(resumed, initial_epoch=2, epochs=3, steps_per_epoch=2).train
        self.assertEqual(column(rest, "mark"), column(whole[2:], "mark"))

    def test_set_epoch_is_obeyed_before_fit_and_in_a_callback(self):
        numbers = fl.source(range(3))
        for source, steps in [(numbers, None), (fl.stream(lambda: range(3)), None), (numbers.repeat(), 3)]:
            expected, data = marks_of(randomised(source).take(3), 9), self.maker(source)()
            options = {"initial_epoch": 1, "steps_per_epoch": steps, "shuffle": False}
            data.set_epoch(8)
            self.assertEqual(column(fit(data, epochs=2, **options).train, "mark"), expected[8:])
            follow = keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _, data=data: data.set_epoch(3 * n))
            self.assertEqual(column(fit(data, epochs=3, callbacks=[follow], **options).train, "mark"), expected[3::3])

    def test_backup_and_restore(self):
        def crash(batch, logs):
            if next(batches) == 9:  # the second of epoch 2
                raise InterruptedError

        model, log = make_model()

        def run(data, *callbacks, **options):
            model.fit(data, epochs=4, verbose=0, callbacks=[seen := Seen(log), *callbacks], **options)
            model._initial_epoch = model._training_state = None  # Keras spoils them for the next call
            return joined(column(seen.train, "mark"))

        for source, steps in [(fl.source(range(4)).shuffle(), None), (fl.source(range(7)).repeat(), 4)]:
            for frequency in ("epoch", 1):
                make, batches = self.maker(source), itertools.count()
                backup = functools.partial(keras.callbacks.BackupAndRestore, "backup", save_freq=frequency)
                whole = run(make(), steps_per_epoch=steps)
                with self.assertRaises(InterruptedError):
                    run(
                        make(),
                        backup(),
                        keras.callbacks.LambdaCallback(on_train_batch_end=crash),
                        steps_per_epoch=steps,
                    )
                done = 10 if LEGACY and frequency == 1 else 8  # Keras 3 begins the broken epoch again
                self.assertEqual(run(make(), backup(), steps_per_epoch=steps), whole[done:])


class Through(keras.utils.Sequence):
    """Each batch is what `read` takes from the flows."""

    def __init__(self, read, *flows):
        super().__init__()
        self.read, self.flows = read, flows

    def __len__(self):
        return len(self.flows[0])

    def __getitem__(self, index):
        return self.read(index, *self.flows)


@one_backend
class ImageIterators(unittest.TestCase):
    PICTURES = np.tile(np.arange(64, dtype=np.float32).reshape(1, 8, 8, 1) ** 2, (16, 1, 1, 1))

    @classmethod
    def setUpClass(cls):
        home = "tf_keras.preprocessing.image" if LEGACY else "keras.src.legacy.preprocessing.image"
        cls.maker = importlib.import_module(home).ImageDataGenerator(channel_shift_range=1000)
        cls.keeper = feedline.keras.dataset(cls.maker.flow(cls.PICTURES), workers=1)  # so workers import Keras once
        list(cls.keeper)

    @classmethod
    def tearDownClass(cls):
        cls.keeper.close()

    def flow(self, seed):
        return self.maker.flow(self.PICTURES, np.arange(16), batch_size=4, seed=seed)

    def epochs(self, source, workers=2):
        with feedline.keras.dataset(source, workers=workers, seed=0) as data:
            return [list(data), list(data)]

    def test_each_image_comes_once_an_epoch_with_a_new_augmentation(self):
        for seed in (None, 3):
            for wrap in (
                lambda flow: flow,
                lambda flow: Through(lambda index, flow: flow[index], flow),
                lambda flow: Through(lambda index, flow: next(flow), flow),
            ):
                epochs = self.epochs(wrap(self.flow(seed)))
                for batches in epochs:
                    self.assertEqual(sorted(label for _, labels in batches for label in labels), list(range(16)))
                self.assertEqual(len({image.tobytes() for images, _ in joined(epochs) for image in images}), 32)

    def test_flows_stay_aligned_if_they_have_one_seed_and_apart_if_they_have_none(self):
        for read in (lambda index, a, b: (a[index], b[index]), lambda index, a, b: (next(a), next(b))):
            for a, b in joined(self.epochs(Through(read, self.flow(1), self.flow(1)))):
                np.testing.assert_equal(a, b)
            [batches, _] = self.epochs(Through(read, self.flow(None), self.flow(None)))
            self.assertNotEqual(*([pair[side][1].tolist() for pair in batches] for side in (0, 1)))

    def test_a_seeded_flow_gives_the_same_for_any_workers_and_stays_usable(self):
        flow = self.flow(3)
        np.testing.assert_equal(self.epochs(flow), self.epochs(self.flow(3), workers=0))
        np.testing.assert_equal(next(flow), next(self.flow(3)))

    def test_a_flow_that_is_made_for_one_batch_is_left_alone(self):
        maker, pictures = self.maker, self.PICTURES

        def read(index, _):
            return next(maker.flow(pictures, np.arange(16), batch_size=4, seed=index))

        np.testing.assert_equal(self.epochs(Through(read, range(3)))[0], [read(index, None) for index in range(3)])

    def test_what_workers_can_not_share_is_an_error(self):
        twice = Through(lambda index, flow: (next(flow), next(flow)), self.flow(None))
        self.assertRaisesRegex(fl.FeedlineError, "next.. twice", self.epochs, twice)
        maker, pictures = self.maker, self.PICTURES
        kept = Through(lambda index, _, flows: flows.setdefault(0, maker.flow(pictures))[0], range(3), {})
        self.assertRaisesRegex(fl.FeedlineError, "Make it in __init__", self.epochs, kept, 1)
        with fl.Loader(fl.source(self.flow(None)), workers=1) as loader:
            self.assertRaisesRegex(fl.ShippingError, "feedline.keras.dataset", list, loader)


if __name__ == "__main__":
    unittest.main(warnings="ignore")
