"""A hybrid network on scikit-learn's handwritten digits: a quantum layer inside an ordinary `nn.Module`."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import trange

import bridge
from dialects import quantum as qu

QUBITS, BATCH = 6, 50


def main(epochs: int = 20) -> float:
    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    split = train_test_split(images.astype("float32") / 16, labels, train_size=1400, random_state=0)
    train_x, test_x, train_y, test_y = map(torch.from_numpy, split)

    circuit = nn.Sequential(qu.nn.AngleEmbedding(QUBITS), qu.nn.StronglyEntanglingLayers(QUBITS, 2), qu.nn.ExpvalZ())
    model = bridge.compile(nn.Sequential(nn.Linear(64, QUBITS), circuit, nn.Linear(QUBITS, 10)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    rows = []
    for epoch in trange(1, epochs + 1, desc="epochs"):
        for batch in torch.randperm(len(train_x)).split(BATCH):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(train_x[batch]), train_y[batch])
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            rows.append((epoch, loss.item(), (model(test_x).argmax(1) == test_y).float().mean().item()))

    print("epoch   loss  test accuracy")
    for epoch, last_loss, accuracy in rows[::-4][::-1]:
        print(f"{epoch:5}  {last_loss:5.3f}  {accuracy:13.1%}")
    return rows[-1][2]


if __name__ == "__main__":
    main()
