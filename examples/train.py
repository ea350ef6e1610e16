"""An ordinary PyTorch script, which the manual runs on two machines. It knows nothing of fpsim."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

model = nn.Sequential()
model.hidden, model.relu, model.dropout, model.head = nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1)
model.to(device)
x, y = torch.randn(64, 8).to(device), torch.randn(64, 1).to(device)

optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    loss = nn.functional.mse_loss(model(x), y)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(f"loss {loss.item():.9f} on {device}")
