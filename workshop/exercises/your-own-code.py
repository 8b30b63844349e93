# %% [markdown]
# The next two cells make a model and train it. The training crashes, as your own notebook would,
# and *Run All Cells* stops there.

# %%
body, head = nn.Linear(5, 8).to(device), nn.Linear(8, 1).to(device)
optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
batches = [(torch.randn(16, 5).to(device), torch.randn(16, 1).to(device)) for _ in range(10)]

# %%
train(body, head, optimizer, batches)

# %% [markdown]
# Let the library find the cause:
#
# 1. In the empty cell below, type `bt.fix()` and run it.
# 2. Run the cell that crashed again, and read the report below it.
# 3. Choose the answer that fits the description at the top, and run the new cell that you get.
# 4. Run the check.

# %%

# %%
lessons.check("13-hunt-2", train)
