"""Stands for timm's `train.py`, which no package of timm has. It makes the same calls on its data."""

import sys
from pathlib import Path

import timm
import torch
from timm.data import Mixup, create_dataset, create_loader
from timm.loss import SoftTargetCrossEntropy
from timm.models import resume_checkpoint
from timm.utils import CheckpointSaver

_, root, out, flag = sys.argv
assert flag == "--no-prefetcher"
model = timm.create_model("test_resnet", num_classes=2)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
train, validation = (
    create_dataset("", root=root, split=it, seed=42, batch_size=8) for it in ("train", "val")
)
common = {"input_size": (3, 32, 32), "batch_size": 8, "use_prefetcher": False, "num_workers": 1}
loader = create_loader(train, is_training=True, auto_augment="rand-m9", re_prob=0.5, **common)
checked = create_loader(validation, is_training=False, crop_pct=0.9, **common)

Path(out).mkdir(exist_ok=True)
last = Path(out, "last.pth.tar")
first_epoch = resume_checkpoint(model, str(last), optimizer) if last.exists() else 0
saver, mixup = CheckpointSaver(model, optimizer, checkpoint_dir=out), Mixup(num_classes=2)
for epoch in range(first_epoch, 3):
    if hasattr(train, "set_epoch"):
        train.set_epoch(epoch)
    assert len(loader) == 3
    for images, labels in loader:
        images, targets = mixup(images, labels)
        optimizer.zero_grad()
        SoftTargetCrossEntropy()(model.train()(images), targets).backward()
        optimizer.step()
    right = sum(int((model.eval()(images).argmax(1) == labels).sum()) for images, labels in checked)
    saver.save_checkpoint(epoch, metric=right)
