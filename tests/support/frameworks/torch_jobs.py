"""Jobs in plain torch and in Accelerate."""

import os
import sys
import warnings
from types import SimpleNamespace

import torch
import torch._dynamo  # Optimizers import it on first use, which takes seconds.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from torch.nn.functional import cross_entropy

from batchwire import RemoteLoader, SettingsError
from tests.support.frameworks.history import History
from tests.support.frameworks.launcher import die


def _model():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 3)
    return model, torch.optim.Adam(model.parameters(), lr=0.05)


def ddp(url, checkpoint, *, dataset="points", use_dcp=False, save_at=None, die_at=None):
    loader = RemoteLoader(url, dataset, seed=2**64 - 1)  # Made before the process group, as frameworks do.
    dist.init_process_group("gloo")
    for name in ("RANK", "WORLD_SIZE"):
        del os.environ[name]
    model, optimizer = _model()
    parts = {"model": model, "loader": loader} | ({} if use_dcp else {"optimizer": optimizer})
    if checkpoint.exists() and use_dcp:
        dcp.load(parts, checkpoint_id=checkpoint)
    elif checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)
    parallel, history = torch.nn.parallel.DistributedDataParallel(model), History()
    for epoch in range(loader.state_dict()["epoch"], 3):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            cross_entropy(parallel(batch["x"]), batch["labels"]).backward()
            optimizer.step()
            history.batches.append((epoch, batch["index"].tolist()))
            if len(history.batches) == save_at and use_dcp:
                dcp.save(parts, checkpoint_id=checkpoint)
            elif len(history.batches) == save_at and dist.get_rank() == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
            if len(history.batches) == die_at and dist.get_rank() == 1:
                die()
    dist.barrier()
    return history.finish(model)


def accelerate(url, checkpoint, *, registered, loading=None, skip=None, save_at=None, die_at=None):
    """`skip` is the (epoch, batches) to pass over. The history's evaluations are the steps that synchronised."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    model, optimizer, loader, test = accelerator.prepare(
        *_model(), RemoteLoader(url, **(loading or {"dataset": "points"})), RemoteLoader(url, "held_out")
    )
    if registered:
        accelerator.register_for_checkpointing(loader)
    if checkpoint.exists():
        accelerator.load_state(checkpoint)
    history = History()
    for epoch in range(skip[0] if skip else loader.state_dict()["epoch"], 3):
        loader.set_epoch(epoch)
        for batch in accelerator.skip_first_batches(loader, skip[1]) if skip and epoch == skip[0] else loader:
            if loader.last.step == 4:  # An evaluation that ends inside an epoch does not end the epoch.
                assert sum(len(accelerator.gather_for_metrics(one["index"])) for one in test) == 25
            with accelerator.accumulate(model):
                accelerator.backward(cross_entropy(model(batch["x"] + torch.rand(3)), batch["labels"]))
                optimizer.step()
                optimizer.zero_grad()
            history.batches.append((epoch, batch["index"].tolist()))
            if accelerator.sync_gradients:
                history.evaluations.append((epoch, loader.last.step))
            if len(history.batches) == save_at:
                accelerator.save_state(checkpoint)
            if len(history.batches) == die_at and accelerator.process_index == 1:
                die()
    accelerator.wait_for_everyone()
    return history.finish(accelerator.unwrap_model(model))


def gather(url, cases):
    """For each (dataset, options), the indices that were gathered as tensors and as objects."""
    accelerator, results = Accelerator(cpu=True), []
    for dataset, options in cases:
        tensors, objects = [], []
        for batch in accelerator.prepare_data_loader(RemoteLoader(url, dataset, **options)):
            gathered = accelerator.gather_for_metrics({"x": batch["x"], "rest": (batch["index"],)})
            assert gathered["x"].shape == (len(gathered["rest"][0]), 3)
            assert accelerator.gather(torch.tensor(1.0)).tolist() == [1.0] * accelerator.num_processes
            tensors += gathered["rest"][0].tolist()
            objects += accelerator.gather_for_metrics(batch["index"].tolist())
        results.append((tensors, objects))
    local = accelerator.prepare(torch.utils.data.DataLoader(range(25), batch_size=4))
    assert torch.cat([accelerator.gather_for_metrics(batch) for batch in local]).tolist() == list(range(25))
    return results


def gather_unpadded(url):
    accelerator = Accelerator(cpu=True)
    for _ in RemoteLoader(url, "held_out"):
        accelerator.gather_for_metrics(torch.zeros(4, 1 + accelerator.process_index))


def split_model(url):
    from accelerate import ParallelismConfig

    Accelerator(cpu=True).state.parallelism_config = ParallelismConfig(tp_size=2)  # A real one needs GPUs.
    assert len(RemoteLoader(url, "points", rank=0, world_size=1)) == 26
    len(RemoteLoader(url, "points"))


def gather_with_unequal_steps(url, dataset="listed"):
    accelerator = Accelerator(cpu=True)
    for batch in RemoteLoader(url, dataset, even_batches=False):
        accelerator.gather_for_metrics(batch["index"])


def _said(work, *arguments):
    """What `work` returns, and the warnings that batchwire gave meanwhile."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = work(*arguments)
    return result, [str(one.message) for one in caught if "loader" in str(one.message)]


def schedules(url):
    """For each way to size a schedule: the rate after each step, and the warnings."""

    def run(style, kind, epochs=2):
        accelerator = Accelerator(cpu=True, step_scheduler_with_optimizer=style != "stepped by the script")
        model, optimizer = _model()
        loader = RemoteLoader(url, "held_out", drop_last=True)
        if style == "local":
            loader = torch.utils.data.DataLoader([{"x": torch.ones(3)}] * 24, batch_size=4)
        if style == "as advised":
            len(loader)  # As for a log line.
            loader = accelerator.prepare(loader)
        total = epochs * len(loader) * (accelerator.num_processes if style in ("as advised", "multiplied") else 1)
        if kind == "linear":
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / total))
        else:
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total, 1e-4)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        if style != "never prepared":
            loader = accelerator.prepare(loader)
        rates, loops = [], range(epochs)
        if style == "no count of epochs":
            del epochs
        for _ in loops:
            for batch in loader:
                accelerator.backward(model(batch["x"]).sum())
                optimizer.step()
                scheduler.step()
                rates += scheduler.get_last_lr()
        return rates

    right = "local", "as advised", "multiplied", "stepped by the script"
    styles = *right, "before prepare", "never prepared", "no count of epochs"
    return [{style: _said(run, style, kind) for style in styles} for kind in ("linear", "cosine")]


def skip_without_naming(url):
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(RemoteLoader(url, "other"))

    def resume():
        for epoch in range(1, 3):
            list(accelerator.skip_first_batches(loader, 3) if epoch == 1 else loader)

    return _said(resume)[1]


def under_deepspeed(url):
    """Accelerate's own code and configurations. DeepSpeed is an empty module, and its adapter only a module's name."""
    from accelerate import ParallelismConfig
    from accelerate.utils import DeepSpeedPlugin, deepspeed

    accelerator, found = Accelerator(cpu=True), {}
    vars(sys.modules["accelerate.accelerator"]).update(
        DummyOptim=deepspeed.DummyOptim, DummyScheduler=deepspeed.DummyScheduler
    )
    sys.modules["deepspeed"] = SimpleNamespace(
        initialize=None, runtime=SimpleNamespace(lr_schedules=SimpleNamespace(VALID_LR_SCHEDULES=()))
    )

    def batch_size(loader):
        """It shows in the locals alone where no model is prepared."""
        sizes = []
        sys.setprofile(lambda frame, *_: sizes.append(frame.f_locals.get("batch_size_per_device")))
        Accelerator._prepare_deepspeed(accelerator, loader)
        sys.setprofile(None)
        return next(filter(None, sizes))

    def loop(module, **options):
        scope = {"__name__": module, "loader": RemoteLoader(url, "held_out", **options)}
        try:
            return eval("[index for batch in loader for index in batch['index'].tolist()]", scope)
        except SettingsError as error:
            return str(error)

    accelerator.state.deepspeed_plugins = plugin = DeepSpeedPlugin()
    type(accelerator).deepspeed_plugin = plugin
    found["batch size"] = batch_size(RemoteLoader(url, "held_out"))
    found["local batch size"] = batch_size(torch.utils.data.DataLoader(range(8), batch_size=4))
    plugin.deepspeed_config["tensor_parallel"] = {"autotp_size": 2}
    found["tensor parallel"] = loop("script")
    del plugin.deepspeed_config["tensor_parallel"]
    accelerator.state.parallelism_config = ParallelismConfig(sp_size=2, sp_backend="deepspeed")
    adapter = "deepspeed.runtime.sequence_parallel.ulysses_sp"
    found |= {"ulysses": loop(adapter, drop_last=True), "ragged": loop(adapter)}
    return found | {"unsharded": loop(adapter, world_size=1), "unadapted": _said(loop, "script")[1][0]}
