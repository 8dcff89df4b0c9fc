"""A Hugging Face `Trainer` that takes a loader wherever it takes a dataset."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler
from transformers import Trainer, TrainingArguments
from transformers.trainer_pt_utils import find_batch_size

from batchwire.errors import SettingsError
from batchwire.integrations.trainer import trl, ulysses
from batchwire.integrations.trainer.arguments import check_batch_size, follow_arguments, is_bare
from batchwire.integrations.trainer.collation import check_mapping, check_padding, warn_of_collator
from batchwire.integrations.trainer.evaluation import TokenMean, weighted
from batchwire.integrations.trainer.resuming import BatchwireState, saved_in
from batchwire.integrations.trainer.views import View, remote_loader
from batchwire.loader import RemoteLoader

_LOADERS = (RemoteLoader, DataLoader)


class RemoteTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` that takes `RemoteLoader`s, and `DataLoader`s, so that one script runs with a server and without.

    What neither a remote loader nor the served code chose of batch size, order and seed comes from the
    `TrainingArguments`. Ordinary datasets work as they do in `Trainer`.

    To combine it with another subclass, name it first: `class Mine(RemoteTrainer, SFTTrainer)`.
    """

    _trl: trl.Trl | None = None
    _resumed: dict[str, Any] | None = None  # What the checkpoint that is being resumed has of the loader.
    _token_mean: TokenMean | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._batch_checks: dict[str, Callable[[Any], None]] = {}  # By stage, where a loader makes the batches.
        self._local_eval: tuple[Any, int | None] = None, None  # A prepared DataLoader, and its own batch size.
        if (kind := trl.trl_kind(type(self))) is not None:
            self._trl = shown = trl.Trl(kind)
            given = [*args, *kwargs.values()]
            config = next((one for one in given if isinstance(one, TrainingArguments)), None)
            shown.refuse_early(config, [one for one in given if isinstance(one, _LOADERS)])
            args, kwargs = tuple(map(shown.hide, args)), {name: shown.hide(one) for name, one in kwargs.items()}
        super().__init__(*args, **kwargs)
        self.train_dataset: Any = self._revealed(self.train_dataset)
        self.eval_dataset: Any = self._revealed(self.eval_dataset)
        self.add_callback(BatchwireState())

    def get_train_dataloader(self) -> Any:
        if not isinstance(loader := self.train_dataset, _LOADERS):
            self._batch_checks.pop("train", None)
            return super().get_train_dataloader()
        if self.args.auto_find_batch_size:
            raise SettingsError("auto_find_batch_size cannot change a loader. Give the loader a batch_size.")
        trl.refuse_own_sampling(type(self))
        return self._loop_over(loader, "train")

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        loader = self.eval_dataset if eval_dataset is None else eval_dataset
        loader = self._revealed(self.eval_dataset[loader] if isinstance(loader, str) else loader)
        if not isinstance(loader, _LOADERS):
            return super().get_eval_dataloader(eval_dataset)
        return self._loop_over(loader, "eval")

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, _LOADERS):
            return super().get_test_dataloader(test_dataset)
        return self._loop_over(test_dataset, "eval")

    def get_resumed_dataloader(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if ulysses.is_adapter(dataloader):  # It cannot skip, and its loader's state has been restored.
            return dataloader
        return super().get_resumed_dataloader(dataloader, *args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)
        for batch in batches if "train" in self._batch_checks else ():
            self._batch_checks["train"](batch)
        return batches, items

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().evaluate(eval_dataset if self._trl is None else self._trl.hide(eval_dataset), *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        loader, (local, local_size) = remote_loader(dataloader), self._local_eval
        if loader is None and dataloader is not local:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        if loader is not None:
            self._refuse_training_loader(loader)
            loader.set_epoch(0)  # Every evaluation sees the same augmentation, so that their figures compare.
            if self.gather_function == self.accelerator.gather:  # type: ignore[has-type]
                self.gather_function = self.accelerator.gather_for_metrics  # Seq2SeqTrainer's choice keeps the repeats.
            if self.args.world_size > 1 and getattr(self.args, "average_tokens_across_devices", False):
                self._token_mean = TokenMean(self.args, self.accelerator)
        step, check = self.prediction_step, self._batch_checks.get("eval", check_mapping)  # type: ignore[has-type]

        def weighted_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            check(inputs)
            last = None if loader is None else loader.last
            # Of a local loader's short last batch, Accelerate cuts what is gathered.
            samples = len(last.indices) if last else local_size or find_batch_size(inputs) or 1
            loss, *rest = step(model, inputs, *args, **kwargs)
            if loss is not None and last is not None and self._token_mean is not None:
                loss = self._token_mean.of_step(loss, bool(last.repeated))
            return None if loss is None else weighted(loss, samples), *rest

        self.prediction_step = weighted_step
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            del self.prediction_step
            self._token_mean = None

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._resumed = saved_in(kwargs.get("resume_from_checkpoint"))
        return super()._inner_training_loop(*args, **kwargs)

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        count = partial(super()._get_num_items_in_batch, *args, **kwargs)
        return count() if self._token_mean is None else self._token_mean.count(count)

    def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Any:
        """TRL's, as is the next."""
        method = super()._prepare_dataset
        return (method if self._trl is None else partial(self._trl.prepare, method))(*args, **kwargs)

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if (loader := self._revealed(dataset)) is not dataset:
            trl.refuse_precomputing(loader)
        return super()._precompute_ref_logps(dataset, *args, **kwargs)

    def _revealed(self, dataset: Any) -> Any:
        return dataset if self._trl is None else self._trl.reveal(dataset)

    def _refuse_training_loader(self, loader: RemoteLoader) -> None:
        if loader is self.train_dataset and self.is_in_train:
            raise SettingsError("Evaluating would move the training loader's place. Make a second RemoteLoader.")

    def _loop_over(self, loader: Any, stage: str) -> Any:
        """What the Trainer is to loop over for this loader."""
        if is_remote := isinstance(loader, RemoteLoader):
            if stage == "eval":
                self._refuse_training_loader(loader)
            follow_arguments(loader, self.args, stage, self._resumed if stage == "train" else None)
            if stage == "train" and ulysses.is_in_use(self.accelerator):
                ulysses.check_loader(loader, self.args, self.accelerator)
        check_batch_size(loader, self.args, stage)
        finish = None if self._trl is None else self._trl.preparation(self, loader, stage)
        self._batch_checks[stage] = check_mapping if finish else self._final_check(loader, stage)
        if is_remote:
            return View(loader, finish) if finish or (stage == "train" and loader._length() is None) else loader
        if isinstance(loader.sampler, DistributedSampler) and loader.sampler.num_replicas > 1:
            raise SettingsError("The Trainer shards a DataLoader itself. Leave its DistributedSampler out.")
        prepared = self.accelerator.prepare(loader)
        if stage == "eval":
            self._local_eval = prepared, loader.batch_size
        return prepared

    def _final_check(self, loader: Any, stage: str) -> Callable[[Any], None]:
        """For each batch of a loader that goes round the trainer's collator."""
        if self._trl is None:
            warn_of_collator(self.data_collator, loader)
        is_first, is_padding_known = True, not (isinstance(loader, RemoteLoader) and is_bare(loader))
        is_cut = stage == "train" and ulysses.is_in_use(self.accelerator)  # Its adapter checks the fields it needs.

        def check(batch: Any) -> None:
            nonlocal is_first, is_padding_known
            check_mapping(batch)
            is_padding_known = is_padding_known or check_padding(self.data_collator, batch)
            if self._trl is not None and not is_cut:
                if is_first:
                    self._trl.check_first(self, loader, stage, batch)
                trl.warn_of_length(self.args, loader, batch)
            is_first = False

        return check
