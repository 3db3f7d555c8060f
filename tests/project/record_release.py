"""Wrote the files in `released/`, by running a checkout of commit 624a544:

    python -m tests.project.record_release CHECKOUT

The files are a record of that release. Do not write them again to make a test pass.
"""

import json
import lzma
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

from tests.project import interface, manual

RELEASED = Path(__file__).parent / "released"
LOSSES = ["CLIPLoss", "SigLIPLoss", "InfoNCELoss", "NTXentLoss", "DCLLoss", "SupConLoss"]
LOSSES += ["MaxSimLoss", "MatryoshkaLoss"]
CALLABLES = [
    *("step", "cached_loss", "split", "group", "verify", "gather"),
    *(f"losses.{loss}{method}" for loss in LOSSES for method in ("", ".forward")),
    "losses.ContrastiveLoss",
    *(f"losses.ContrastiveLoss.{m}" for m in ("anchor_loss", "similarity", "forward", "contrast")),
    *("losses.masked_mean", "losses.masked_logsumexp"),
    "integrations.lightning.HostBatches.transfer_batch_to_device",
    "integrations.transformers.CachedTrainer",
    *("integrations.opacus.per_example_step", "integrations.opacus.group_step"),
]
SIMCLR_OPTIONS = "--data digits --batch 8 --steps 4 --save-every 2 --device cpu"


def learnable_loss(name):
    from gradcache import losses

    if name == "MatryoshkaLoss":
        return losses.MatryoshkaLoss(losses.SigLIPLoss(learnable=True), [2, 4]).double()
    return getattr(losses, name)(learnable=True).double()


def train_loss(loss, inputs):
    """Takes one step of gradient descent on the loss's parameters, and returns the loss before."""
    loss.zero_grad()
    value = loss(*inputs)
    value.backward()
    torch.optim.SGD(loss.parameters(), 0.05).step()
    return value.item()


def write_json(name, content):
    (RELEASED / name).write_text(json.dumps(content, indent=1) + "\n")


def record_interface(checkout):
    names = [f"gradcache.{name}" for name in CALLABLES]
    write_json("signatures.json", {name: interface.parameters(name) for name in names})
    scripts = sorted((checkout / "examples").glob("[a-z]*.py"))
    write_json("flags.json", {script.name: interface.flags(script) for script in scripts})


def record_snippets(checkout):
    (RELEASED / "snippets").mkdir(exist_ok=True)
    for page in manual.pages(checkout):
        if blocks := manual.blocks(page):
            (RELEASED / "snippets" / f"{page.stem}.txt").write_text("\n".join(blocks))


def record_losses():
    """Saves each loss's state after one update, and its values in the next two."""
    records = {}
    for name in LOSSES:
        shape = (6, 3, 4) if name == "MaxSimLoss" else (6, 4)
        inputs = [torch.randn(shape, dtype=torch.float64) for _ in range(2)]
        if name == "MaxSimLoss":
            inputs = [(tokens, torch.ones(6, 3, dtype=torch.bool)) for tokens in inputs]
        elif name == "SupConLoss":
            inputs[1] = torch.arange(6) % 3
        loss = learnable_loss(name)
        train_loss(loss, inputs)
        state = loss.state_dict()
        state.update({key: value.clone() for key, value in state.items()})
        values = [train_loss(loss, inputs) for _ in range(2)]
        records[name] = {"state": state, "inputs": inputs, "values": values}
    torch.save(records, RELEASED / "losses.pt")


def record_trainer():
    """Saves a checkpoint after the first of the task's three updates."""
    from tests.support.trainers import fresh, make

    (RELEASED / "trainer").mkdir(exist_ok=True)
    with fresh() as directory:
        make(directory, max_steps=1, save_strategy="steps", save_steps=1).train()
        for file in Path(directory, "checkpoint-1").iterdir():
            if file.name not in ("rng_state.pth", "training_args.bin"):  # These are not needed.
                shutil.copy(file, RELEASED / "trainer")


def record_simclr(checkout):
    """Saves the checkpoint after two of four steps, and the losses of all four.

    All but eight channels of each layer start at zero and stay there, so the file compresses well.
    """
    adamw = torch.optim.AdamW

    def keep_checkpoint(*_):
        if checkpoint.exists():
            (RELEASED / "simclr.pt.xz").write_bytes(lzma.compress(checkpoint.read_bytes()))

    def narrowed(parameters, *args, **kwargs):
        parameters = list(parameters)
        for parameter in parameters:
            parameter.data[8:] = 0
            if parameter.dim() > 1:
                parameter.data[:, 8:] = 0
        optimizer = adamw(parameters, *args, **kwargs)
        optimizer.register_step_pre_hook(keep_checkpoint)
        return optimizer

    with tempfile.TemporaryDirectory() as out, mock.patch("torch.optim.AdamW", narrowed):
        checkpoint = Path(out, "gradcache.pt")
        script = checkout / "examples" / "simclr.py"
        interface.run_example(script, *SIMCLR_OPTIONS.split(), "--out", out)
        write_json("simclr_losses.json", torch.load(checkpoint, weights_only=True)["losses"])


def main(checkout):
    sys.path.insert(0, str(checkout))
    import gradcache

    assert Path(gradcache.__file__).is_relative_to(checkout)
    torch.manual_seed(0)
    RELEASED.mkdir(exist_ok=True)
    record_interface(checkout)
    record_snippets(checkout)
    record_losses()
    record_trainer()
    record_simclr(checkout)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
