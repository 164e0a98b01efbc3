"""Takes one step on eleven packed rows under torchrun: JOB SHARDS RESULTS.

Each rank writes the losses that it saw, all of which must be that of the unsharded model on the documents apart.
"""

import json
import sys
from pathlib import Path

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import shardline as sl
from tiny_models import tiny_model

job, shards, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
packed = sl.Packed(shards, 32)
rows = packed.subset(range(len(packed) - 11, len(packed)))
losses = {}


def loader(flat=False, **options):
    return sl.Loader(rows, 6, fields=sl.causal_lm("mask.npy", flat=flat), **options)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def save(name, gradients):
    if dist.get_rank() == 0:
        torch.save(gradients, folder / f"{name}.pt")


def split_by_tensors(model, mesh):
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh, plan)
    return model


def share_of_loss(model, batch, group):
    """This rank's part of the mean over the labelled tokens of all ranks."""
    count = (batch["labels"] >= 0).sum()
    dist.all_reduce(count, group=group)
    return model(**batch, num_items_in_batch=count).loss


def summed(tensor, group):
    dist.all_reduce(tensor := whole(tensor), group=group)
    return tensor


def under_trainer(name, model, flat=False):
    from shardline.transformers import Trainer

    before = {name: whole(it) for name, it in model.named_parameters()}
    plain = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    arguments = transformers.TrainingArguments(
        folder / name,
        use_cpu=True,
        max_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        logging_steps=1,
        **plain,
    )
    trainer = Trainer(model, arguments, train_dataset=loader(flat))
    losses[f"{name} evaluation"] = trainer.evaluate(loader(flat))["eval_loss"]
    losses[f"{name} prediction"] = trainer.predict(loader(flat)).metrics["test_loss"]
    losses[f"{name} training"] = trainer.train().training_loss
    save(name, {name: before[name] - whole(it) for name, it in model.named_parameters()})


def uneven():
    under_trainer("rows", tiny_model("llama"))
    under_trainer("flat", tiny_model("llama"), flat=True)


def mesh():
    dist.init_process_group("gloo")
    early = loader()
    for names in [("dp", "tp"), ("tp", "dp")]:
        grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
        for doubtful in (early, loader()):
            with pytest.raises(ValueError, match=r"dimension 'tp'.*group=mesh"):
                next(iter(doubtful))
        data = grid["dp"].get_group()
        for kind, group in {"whole": grid, "part": grid["dp"], "group": data}.items():
            model = split_by_tensors(tiny_model("llama"), grid["tp"])
            (batch,) = loader(group=group)
            (loss := share_of_loss(model, batch, data)).backward()
            losses[f"{names} {kind}"] = summed(loss, data).item()
            save(f"{names} {kind}", {name: summed(it.grad, data) for name, it in model.named_parameters()})
        with pytest.raises(ValueError, match="no data-parallel dimension"):
            loader(group=grid["tp"])
    with pytest.raises(ValueError, match="'number 0'"):
        loader(group=init_device_mesh("cpu", (2, 2)))
    hybrid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_replicate", "dp_shard"))
    assert loader(group=hybrid).samples_at(0) == loader(group=dist.group.WORLD).samples_at(0)

    if dist.get_rank() == 0:
        tiny_model("llama").save_pretrained(folder / "model")
    dist.barrier()
    # accelerate takes a mesh only on accelerators, although all that follows works on processors too.
    accelerate.ParallelismConfig._validate_accelerator = lambda *_: None
    sharding = transformers.distributed.DistributedConfig(tp_size=2, fsdp_size=2)
    under_trainer(
        "trainer",
        transformers.AutoModelForCausalLM.from_pretrained(folder / "model", distributed_config=sharding),
    )


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def configure_model(self):
            self.model = split_by_tensors(tiny_model("llama"), self.device_mesh["tensor_parallel"])

        def training_step(self, batch):
            data = self.device_mesh["data_parallel"].get_group()
            loss = share_of_loss(self.model, batch, data)
            losses["training"] = summed(loss, data).item()
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, foreach=False)

    strategy = lightning.pytorch.strategies.ModelParallelStrategy(
        data_parallel_size=2, tensor_parallel_size=2
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=4, strategy=strategy, max_epochs=1, **quiet)
    trainer.fit(Module(), loader())


{"uneven": uneven, "mesh": mesh, "lightning": lightning}[job]()
(folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps(losses))
dist.barrier()
dist.destroy_process_group()
