"""The demo's trainer: an ordinary training loop whose loader is remote."""

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from torch import nn

from batchwire import RemoteLoader
from batchwire_server.pipeline.demo import TOPICS, VOCABULARY


class _MeanOfWords(nn.Module):
    """A classifier over the mean of a sentence's embeddings."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(len(VOCABULARY), 32)
        self.classify = nn.Linear(32, len(TOPICS))

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        mask = attention_mask.unsqueeze(-1)
        logits: torch.Tensor = self.classify((self.embed(input_ids) * mask).sum(1) / mask.sum(1))
        return logits


def train(urls: list[str], epochs: int, device: str | None) -> None:
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    console = Console(highlight=False)
    console.print(f"Training on {device}, with batches from {', '.join(urls)}")
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is tiny, and the server may share this machine.
    model = _MeanOfWords().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with RemoteLoader(urls, "train", device=device) as loader, Progress(*columns, console=console) as progress:
        for epoch in range(epochs):
            bar = progress.add_task(f"epoch {epoch}", total=len(loader))
            for input_ids, attention_mask, labels in loader:
                loss = nn.functional.cross_entropy(model(input_ids, attention_mask), labels)
                optimizer.zero_grad()
                loss.backward()  # type: ignore[no-untyped-call]
                optimizer.step()
                progress.update(bar, advance=1, description=f"epoch {epoch}  loss {loss.item():.3f}")
    right = total = 0
    with RemoteLoader(urls, "test", device=device) as loader, torch.no_grad():
        for input_ids, attention_mask, labels in loader:
            right += int((model(input_ids, attention_mask).argmax(1) == labels).sum())
            total += len(labels)
    console.print(f"Test accuracy: {right / total:.1%} of {total:,} sentences in {len(TOPICS)} topics")
