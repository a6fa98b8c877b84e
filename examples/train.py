"""A small training script with three common memory mistakes."""

import torch
from torch import nn

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
loader = [(torch.randn(64, 256), torch.randint(10, (64,))) for _ in range(200)]
model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 10)).to(device)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

running_loss = 0.0
for x, y in loader:
    model.to(device)
    loss = criterion(model(x.to(device)), y.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    running_loss += loss
print(f"mean loss {running_loss / len(loader):.3f}")

model.eval()
predictions = []
for x, _ in loader:
    predictions.append(model(x.to(device)).cpu())
print(torch.cat(predictions).shape)
