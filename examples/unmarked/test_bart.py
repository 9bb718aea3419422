"""Ordinary GPU tests, which know nothing of fitcheck."""

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("rows", [2, 8, 16])
def test_fine_tuning(rows):
    model = AutoModelForSeq2SeqLM.from_pretrained("facebook/bart-large-cnn").cuda().train()
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.randint(10, 1000, (rows, 1024), device="cuda")
    with torch.autocast("cuda", torch.float16):
        loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    assert 0 < loss.item() < 10
