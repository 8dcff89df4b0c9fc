"""A Hugging Face `Trainer` that takes a `RemoteLoader` wherever it takes a dataset. Needs transformers."""

from collections.abc import Generator, Mapping
from typing import Any

from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import ExportableState

from batchwire.errors import SettingsError, StateError
from batchwire.integrations.dataloader import DataLoaderAttributes
from batchwire.loader import RemoteLoader
from batchwire.wire.settings import Cursor

_START_OVER = "To start an epoch from its beginning instead, pass TrainingArguments(ignore_data_skip=True)."


class RemoteTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` that takes `RemoteLoader`s, which decide batch size, order and collation.

    Ordinary datasets work as they do in `Trainer`.

    To combine it with another subclass, name it first: `class Mine(RemoteTrainer, Seq2SeqTrainer)`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.add_callback(BatchwireState())

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, RemoteLoader):
            return super().get_train_dataloader()
        if self.args.auto_find_batch_size:
            raise SettingsError("auto_find_batch_size cannot change a RemoteLoader. Give the loader a batch_size.")
        loader = self._checked(self.train_dataset, "train")
        return _Unsized(loader) if loader._length() is None else loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        loader = self.eval_dataset if eval_dataset is None else eval_dataset
        loader = self.eval_dataset[loader] if isinstance(loader, str) else loader
        if not isinstance(loader, RemoteLoader):
            return super().get_eval_dataloader(eval_dataset)
        return self._checked(loader, "eval")

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, RemoteLoader):
            return super().get_test_dataloader(test_dataset)
        return self._checked(test_dataset, "eval")

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)
        if batches and isinstance(self.train_dataset, RemoteLoader):
            _check_batch(batches[0])
        return batches, items

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, RemoteLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        if dataloader is self.train_dataset and self.is_in_train:
            raise SettingsError("Evaluating would move the training loader's place. Make a second RemoteLoader.")
        dataloader.set_epoch(0)  # Every evaluation sees the same augmentation, so that their figures compare.
        if self.gather_function == self.accelerator.gather:  # type: ignore[has-type]
            self.gather_function = self.accelerator.gather_for_metrics  # Seq2SeqTrainer's choice keeps the repeats.
        step = self.prediction_step  # type: ignore[has-type]

        def weighted_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            _check_batch(inputs)
            loss, *rest = step(model, inputs, *args, **kwargs)
            if loss is not None and dataloader.last is not None:
                # The loop repeats each loss `eval_batch_size` times, and our batches differ in size.
                per_sample, loss = loss.repeat(len(dataloader.last.indices)), loss.detach()
                loss.repeat = lambda _: per_sample
            return loss, *rest

        self.prediction_step = weighted_step
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            del self.prediction_step

    def _checked(self, loader: RemoteLoader, stage: str) -> RemoteLoader:
        name = f"per_device_{stage}_batch_size"
        asked = getattr(self.args, name)
        if asked != getattr(TrainingArguments, name) and loader.batch_size not in (
            None,
            getattr(self.args, f"{stage}_batch_size"),
        ):
            raise SettingsError(
                f"{name} is {asked}, but {loader!r} makes batches of {loader.batch_size}. "
                "Give the loader that batch_size, or leave the argument out."
            )
        return loader


class _Unsized(DataLoaderAttributes):
    """A training loader with no `len()`, whose restored state stands in for the Trainer's own idea of its place.

    The Trainer takes all of such a run's steps so far to lie in one epoch, and would skip that many batches of it.
    """

    def __init__(self, loader: RemoteLoader) -> None:
        self.loader = loader
        self.epochs_ahead: int | None = None  # Of the Trainer's count, once a state has been restored.

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def __iter__(self) -> Generator[Any]:
        return iter(self.loader)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch + (self.epochs_ahead or 0))

    def _loop_from(self, step: int | None) -> Generator[Any]:
        return self.loader._loop_from(step if self.epochs_ahead is None else None)


def _check_batch(batch: Any) -> None:
    if not isinstance(batch, Mapping):
        raise SettingsError(
            f"The Trainer calls model(**batch), and the server's collate_fn returns a {type(batch).__name__}. "
            "Have it return a dict."
        )


class BatchwireState(TrainerCallback, ExportableState):  # type: ignore[misc]
    """The callback that saves the loader's state in trainer_state.json, under this class's name, and checks resumes."""

    def __init__(self) -> None:
        self._loader: RemoteLoader | None = None

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {}, "loader": None if self._loader is None else self._loader.state_dict()}

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        loader = train_dataloader.loader if isinstance(train_dataloader, _Unsized) else train_dataloader
        self._loader = loader if isinstance(loader, RemoteLoader) else None
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {}).get("loader")
        if self._loader is None or saved is None or not state.global_step or args.ignore_data_skip:
            return
        accumulated, steps = args.gradient_accumulation_steps, self._loader._length() or 0
        try:
            self._loader.load_state_dict(saved)
        except StateError as error:
            raise StateError(f"{error}\n{_START_OVER}") from None
        if isinstance(train_dataloader, _Unsized):
            train_dataloader.epochs_ahead = saved["epoch"] - state.global_step // state.max_steps
            return
        # The Trainer works out its place from global_step and len(), which is right only if neither has changed.
        epoch, updates = divmod(state.global_step, max(1, -(-steps // accumulated)))
        if (count := self._loader._count) is None:
            place = self._loader._upcoming().cursor
        else:
            spot = count.upcoming(self._loader._progress.cursor)
            place = Cursor(epoch=spot.loop, step=spot.step)
        if place.cut_step or (place.epoch, place.step) != (epoch, updates * accumulated):
            raise StateError(
                f"The checkpoint is at step {place.step} of epoch {place.epoch}, with world_size={saved['world_size']} "
                f"and batch_size={saved['batch_size']}. The Trainer would go on at step {updates * accumulated} of "
                f"epoch {epoch}, with world_size={args.world_size} and batch_size={self._loader.batch_size}, and miss "
                f"or repeat samples. Resume with the same settings and gradient_accumulation_steps. {_START_OVER}"
            )
