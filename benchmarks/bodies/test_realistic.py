"""Ordinary GPU tests with no mark. ``benchmarks/body_peaks.py`` runs them in two ways."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
    Trainer,
    TrainingArguments,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPT, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def load(name, kind=AutoModelForCausalLM, **options):
    return kind.from_pretrained(name, **options)


def tokens(rows, length):
    return torch.randint(100, 5000, (rows, length), device="cuda")


def text_rows(count, length):
    return [{"input_ids": row, "labels": row} for row in torch.randint(100, 5000, (count, length))]


def trainer(model, folder, rows, **options):
    arguments = TrainingArguments(folder, max_steps=2, report_to=[], save_strategy="no", **options)
    return Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


def test_trainer_with_evaluation(tmp_path):
    run = trainer(load(GPT), tmp_path, text_rows(16, 256), fp16=True)
    run.train()
    run.predict(text_rows(16, 32))


def test_teacher_and_student():
    teacher, student = load("openai-community/gpt2").cuda().eval(), load(GPT).cuda().train()
    optimizer, ids = torch.optim.AdamW(student.parameters()), tokens(4, 256)
    for _ in range(2):
        with torch.no_grad():
            wanted = teacher(ids).logits.softmax(-1)
        found = student(ids).logits.log_softmax(-1)
        torch.nn.functional.kl_div(found, wanted, reduction="batchmean").backward()
        optimizer.step()
        optimizer.zero_grad()


def test_beams():
    model = load("google-t5/t5-small", AutoModelForSeq2SeqLM).cuda()
    model.generate(tokens(8, 256), num_beams=4, min_new_tokens=12, max_new_tokens=12)


def test_qlora(tmp_path):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = prepare_model_for_kbit_training(load(SMOL, quantization_config=nf4))
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    trainer(model, tmp_path, text_rows(16, 256)).train()


def test_save_and_reload(tmp_path):
    model, ids = load(GPT).cuda(), tokens(2, 128)
    model.save_pretrained(tmp_path)
    again = load(tmp_path, device_map="cuda")
    with torch.no_grad():
        (model(ids).logits - again(ids).logits).abs().max()


def test_preference_with_a_reference_model():
    policy = load(GPT).cuda()
    reference, ids = copy.deepcopy(policy).requires_grad_(False), tokens(4, 256)
    gain = policy(ids).logits.log_softmax(-1) - reference(ids).logits.log_softmax(-1)
    chosen, rejected = gain.gather(-1, ids[..., None]).sum((1, 2)).chunk(2)
    torch.nn.functional.softplus(rejected - chosen).mean().backward()


def test_merging_an_adapter():
    model = get_peft_model(load(SMOL).cuda(), LoraConfig(target_modules="all-linear", r=64))
    with torch.no_grad():
        before = model(tokens(2, 256)).logits
        (model.merge_and_unload()(tokens(2, 256)).logits - before).norm()


def test_resuming_an_optimizer(tmp_path):
    model = load(BERT, AutoModelForSequenceClassification).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    model(tokens(8, 128)).logits.sum().backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    torch.optim.AdamW(model.parameters()).load_state_dict(torch.load(tmp_path / "state.pt"))


def test_images_under_autocast():
    model = load("microsoft/resnet-50", AutoModelForImageClassification).cuda().train()
    average, scaler = torch.optim.swa_utils.AveragedModel(model), torch.amp.GradScaler()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with torch.autocast("cuda"):
        loss = model(torch.randn(32, 3, 224, 224).cuda()).logits.square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    average.update_parameters(model)


def test_sampling_after_a_long_prompt():
    model = load(SMOL, dtype=torch.float16, device_map="auto")
    options = {"do_sample": True, "num_return_sequences": 4, "min_new_tokens": 4}
    model.generate(tokens(2, 1024), max_new_tokens=4, **options)
