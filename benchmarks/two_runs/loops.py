"""One recipe for training, and three loops that follow it: a plain one, Lightning's and Hugging Face's Trainer."""

import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils.data import DataLoader, SequentialSampler

from benchmarks.two_runs.models import Subject

STEPS = 3


@dataclass
class Training:
    """What a loop is to do. A bug is planted by changing this, and its patches last as long as `patches`."""

    subject: Subject
    model: torch.nn.Module
    examples: list[dict]
    validation: list[dict]
    optimizer: type
    options: dict
    seed: int
    autocast: bool
    patches: ExitStack
    clip: float | None = 0.25
    schedule_start: int = 0
    on_optimizer: list[Callable] = field(default_factory=list)

    def optimizers(self):
        """The optimiser, and a schedule that lowers its rate at each step."""
        optimizer = self.optimizer(self.model.parameters(), **self.options)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - (self.schedule_start + step) / 20)
        for change in self.on_optimizer:
            change(optimizer)
        return optimizer, schedule


def plain(training):
    model, (optimizer, schedule) = training.model, training.optimizers()
    torch.manual_seed(training.seed)
    for batch in DataLoader(training.examples, training.subject.batch):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=training.autocast):
            loss = model(**batch)["loss"]
        loss.backward()
        if training.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), training.clip)
        optimizer.step()
        schedule.step()


def lightning(training):
    """It begins with Lightning's sanity validation."""
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = training.model

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            self.log("validation_loss", self.model(**batch)["loss"])

        def configure_optimizers(self):
            optimizer, schedule = training.optimizers()
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    is_half = next(training.model.parameters()).dtype == torch.bfloat16
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision="bf16-mixed" if training.autocast else "bf16-true" if is_half else "32-true",
        max_epochs=1,
        check_val_every_n_epoch=2,
        gradient_clip_val=training.clip,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    torch.manual_seed(training.seed)
    loaders = [DataLoader(examples, training.subject.batch) for examples in (training.examples, training.validation)]
    trainer.fit(Task(), *loaders)


def trainer(training):
    import transformers

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return SequentialSampler(self.train_dataset)

    # The arguments leave their precision in the environment, where the next run would find it.
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            bf16=training.autocast,
            num_train_epochs=1,
            per_device_train_batch_size=training.subject.batch,
            max_grad_norm=training.clip or 0,
            seed=training.seed,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        loop = InOrder(training.model, arguments, train_dataset=training.examples, optimizers=training.optimizers())
        loop.remove_callback(transformers.PrinterCallback)
        loop.train()


LOOPS = {loop.__name__: loop for loop in (plain, lightning, trainer)}
