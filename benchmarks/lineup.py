"""The workloads of an ordinary run, as suite/workload, each with its label in the rankings and the chart."""

# Whole jobs, each beside the tools that people use for it.
JOBS = {
    "torch_loader/imagenet-program": "Unchanged torch program, JPEG photographs",
    "torch_loader/cifar-program": "Unchanged torch program, 32x32 images",
    "recipes/supervised": "ImageNet recipe with RandAugment",
    "recipes/supervised-cached": "ImageNet recipe from a resized cache",
    "recipes/contrastive": "Colour jitter and blur recipe",
    "recipes/crops": "Anti-aliased crop and flip",
    "recipes/flac-48k": "Speech: FLAC to log-mel",
    "recipes/h264-720p": "Video: clips of 720p H.264",
    "tables/parquet": "Parquet, 40 numeric columns",
    "tables/parquet-mixed": "Parquet with nulls, strings and lists",
    "tables/csv": "CSV",
    "tokens/parquet": "Packed tokens from Parquet",
    "tokens/text": "Packed tokens from text, by GPT-2's tokenizer",
    "shards/jpeg": "Remote JPEG shards on 8 ranks",
    "shards/tokens": "Remote token shards on 8 ranks",
    "keras_fit/photographs": "Keras fit, JPEG photographs",
    "keras_fit/large": "Keras fit, a wrapped PyDataset of arrays",
    "training/images": "Training a small convolutional net",
    "training/table": "Training a small click model",
}

# Small workloads that show when the engine, the drop-in or the Ray workers get slower.
GUARDS = {
    "engine/small": "Engine: 32 floats, batch 256",
    "engine/rows": "Engine: rows of a 188 MB array",
    "engine/large": "Engine: 3x224x224 floats",
    "engine/tokens": "Engine: tokenising in pure Python",
    "engine/jpeg": "Engine: JPEGs through Pillow",
    "engine/short": "Engine: epochs of six batches",
    "engine/arrays": "Engine: `fl.arrays` on the 188 MB array",
    "torch_loader/small": "Drop-in: 32 floats",
    "torch_loader/small-persistent": "Drop-in: 32 floats, persistent workers",
    "torch_loader/large": "Drop-in: 3x224x224 floats",
    "torch_loader/large-persistent": "Drop-in: 3x224x224 floats, persistent workers",
    "ray_data/small": "Ray: 32 floats",
    "ray_data/large": "Ray: 3x224x224 floats",
}
