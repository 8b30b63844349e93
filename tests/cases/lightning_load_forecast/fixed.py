import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)
torch.manual_seed(0)


class LoadForecaster(L.LightningModule):
    def __init__(self, hidden=12, lr=5e-3):
        super().__init__()
        self.save_hyperparameters()
        self.lstm = nn.LSTM(1, hidden, batch_first=True)
        self.readout = nn.Linear(hidden, 1)
        self.context = None

    def on_train_epoch_start(self):
        self.context = None

    def forward(self, load, state=None):
        out, state = self.lstm(load, state)
        return self.readout(out), state

    def training_step(self, batch, batch_idx):
        past, future = batch
        forecast, state = self(past, self.context)
        self.context = tuple(s.detach() for s in state)
        loss = nn.functional.huber_loss(forecast, future)
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        past, future = batch
        self.log("val_mae", (self(past)[0] - future).abs().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


def make_loader(days):
    hours = torch.arange(days * 24 + 1.0)
    load = torch.sin(hours * 0.2618) + 0.1 * torch.randn_like(hours)
    return DataLoader(TensorDataset(load[:-1].view(days, 24, 1), load[1:].view(days, 24, 1)), shuffle=False)


if __name__ == "__main__":
    model = LoadForecaster()
    trainer = L.Trainer(max_epochs=2, accelerator="cpu", logger=False, enable_checkpointing=False,
                        enable_progress_bar=False, enable_model_summary=False)
    trainer.fit(model, make_loader(6), make_loader(2))
    print(f"val MAE {trainer.callback_metrics['val_mae']:.4f}")
