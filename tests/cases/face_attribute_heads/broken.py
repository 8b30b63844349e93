import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)
torch.manual_seed(0)
TASKS = {
    "age": (1, nn.L1Loss(), 0.5),
    "glasses": (1, nn.BCEWithLogitsLoss(), 1.0),
    "emotion": (5, nn.CrossEntropyLoss(), 1.0),
}


class Faces(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        labels = {"age": torch.rand(1), "glasses": torch.tensor([index % 2.0]), "emotion": index % 5}
        return torch.rand(1, 8, 8), labels


class AttributeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
        self.heads = nn.ModuleDict({task: nn.Linear(36, spec[0]) for task, spec in TASKS.items()})

    def forward(self, face):
        shared = self.trunk(face)
        return {task: head(shared) for task, head in self.heads.items()}


def train_step(net, optimizer, face, labels):
    optimizer.zero_grad()
    outputs = net(face)
    losses = {task: weight * criterion(outputs[task], labels[task]) for task, (_, criterion, weight) in TASKS.items()}
    for task_loss in losses.values():
        task_loss.backward()
    optimizer.step()
    return {task: round(value.item(), 3) for task, value in losses.items()}


net = AttributeNet()
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
for face, labels in DataLoader(Faces(), batch_size=4):
    print(train_step(net, optimizer, face, labels))
