import torch

TEXTS = [
    "A short one.",
    "",
    "  Grüße aus Köln, with spaces around  ",
    "The harbour froze over that winter, and the boats stayed in. " * 60,  # past every model's limit
    "Paris is the capital of France, and its largest city.",
    "x",
]


def assert_close(ours, theirs):
    torch.testing.assert_close(torch.as_tensor(ours), torch.as_tensor(theirs), atol=1e-4, rtol=0)
