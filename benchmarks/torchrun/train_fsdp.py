"""Two steps of FSDP training for a model of Qwen2.5-7B's shape. torchrun starts it."""

import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, Qwen2Config

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
config = Qwen2Config(
    hidden_size=3584,
    intermediate_size=18944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
    vocab_size=152064,
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
for unit in (*model.model.layers, model):
    fully_shard(unit)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(2):
    ids = torch.randint(config.vocab_size, (1, 1024), device="cuda")
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss.detach(), dist.ReduceOp.AVG)
    print("loss", loss.item())
dist.destroy_process_group()
