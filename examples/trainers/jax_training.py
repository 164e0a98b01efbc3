"""Trains a linear classifier with JAX 0.10.2, and goes on from its checkpoint if there is one.

    python examples/trainers/jax_training.py shards/train checkpoint.npz

On several hosts, call `jax.distributed.initialize()` first. Each process then loads the rows of its devices.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import shardline as sl

SIZE, RATE = 16, 0.01


@jax.jit
def train_step(weights: Any, images: Any, labels: Any) -> Any:
    def loss(weights: Any) -> Any:
        scores = jax.nn.log_softmax(images.reshape(len(images), -1) / 255 @ weights)
        return -jnp.take_along_axis(scores, labels[:, None], 1).mean()

    return weights - RATE * jax.grad(loss)(weights)


def save(path: Path, weights: Any, loader: sl.Loader) -> None:
    np.savez(staged := path.with_suffix(".new.npz"), weights=weights, loader=json.dumps(loader.state_dict()))
    staged.replace(path)


def train(data: str, checkpoint: Path, global_batch_size: int, steps: int, save_every: int) -> None:
    loader = sl.Loader(
        data,
        global_batch_size // jax.process_count(),
        fields={"image": sl.Image(size=SIZE, crop="random_resized"), "label": sl.Int("cls")},
        shuffle=True,
        rank=jax.process_index(),
        world_size=jax.process_count(),
        steps=steps,
        arrays="numpy",
    )
    weights: Any = np.zeros((3 * SIZE * SIZE, len(loader.dataset.classes)), "float32")
    if checkpoint.exists():
        saved = np.load(checkpoint)
        weights = saved["weights"]
        loader.load_state_dict(json.loads(str(saved["loader"])))
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
    by_row = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    for batch in loader if loader.epoch == 0 else ():
        arrays = [jax.make_array_from_process_local_data(by_row, batch[name]) for name in ("image", "label")]
        weights = train_step(weights, *arrays)
        if loader.step % save_every == 0 and jax.process_index() == 0:
            save(checkpoint, weights, loader)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("checkpoint", type=Path)
    for flag, default in [("--global-batch-size", 256), ("--steps", 1000), ("--save-every", 100)]:
        parser.add_argument(flag, type=int, default=default)
    train(**vars(parser.parse_args()))
