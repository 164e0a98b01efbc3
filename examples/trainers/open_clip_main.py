"""Runs the training program of open_clip 4.3.0, unchanged, on shards of images with a `txt` each.

    torchrun --nproc-per-node 8 examples/trainers/open_clip_main.py --train-data shards/pairs --model ViT-B-32

It takes open_clip's own flags. Validation data is still read by open_clip.
"""

import sys
from typing import Any

from open_clip_train import data, main

import shardline as sl

_readers_of_open_clip = data.get_dataset_fn


def image_field(preprocess: Any) -> sl.Image:
    """Returns the native form of open_clip's default transform for training."""
    crop, *_, normalize = preprocess.transforms
    return sl.Image(
        size=crop.size,
        crop="random_resized",
        scale=crop.scale,
        ratio=crop.ratio,
        interpolation=crop.interpolation.value,
        mean=normalize.mean,
        std=normalize.std,
    )


def get_dataset(args: Any, preprocess: Any, is_train: bool, tokenizer: Any, **others: Any) -> Any:
    if not is_train:
        reader = _readers_of_open_clip(args.val_data, args.dataset_type)
        return reader(args, preprocess, is_train=False, tokenizer=tokenizer, **others)
    if set(args.aug_cfg) - {"scale", "ratio"} or args.use_naflex or args.dataset_resampled:
        raise ValueError("this loader only crops; add other steps to image_field, from shardline.augment")
    step_size = args.batch_size * args.world_size
    loader: Any = sl.Loader(
        args.train_data,
        args.batch_size,
        fields={"image": image_field(preprocess), "text": sl.Text("txt")},
        batch_transform=lambda batch: {"image": batch["image"], "text": tokenizer(batch["text"])},
        shuffle=True,
        seed=args.seed,
        drop_last=True,
        global_batch_size=step_size * args.accum_freq,
        steps=args.train_num_samples
        and args.train_num_samples // (step_size * args.accum_freq) * args.accum_freq,
    )
    loader.num_batches, loader.num_samples = len(loader), len(loader) * step_size
    return data.DataInfo(loader, loader.sampler)


if __name__ == "__main__":
    data.get_dataset_fn = lambda *_: get_dataset
    main.main(sys.argv[1:])
