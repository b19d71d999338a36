"""Hugging Face's libraries and torchvision on one virtual T4, with --no-weights."""

import os
from pathlib import Path

import torch
import torchvision
import transformers
from checks import allocated, check, peak
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments

os.environ["HF_HUB_OFFLINE"] = "1"
SPECIAL = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
GPT2Config(n_embd=512, n_head=8, n_layer=2, n_positions=256, vocab_size=32768, **SPECIAL).save_pretrained("small")
PROMPT = {"input_ids": torch.ones(2, 16, dtype=torch.long), "attention_mask": torch.ones(2, 16, dtype=torch.long)}


def load(**options):
    return AutoModelForCausalLM.from_pretrained("small", **options)


def buffers(model):
    return sum(buffer.numel() * buffer.element_size() for buffer in model.buffers() if buffer.is_cuda)


@check
def half_precision():
    model = load(torch_dtype=torch.float16).cuda()
    return allocated() - buffers(model)


@check
def generation():
    model, found = load().cuda(), {}
    prompt = {name: tensor.cuda() for name, tensor in PROMPT.items()}
    ways = {"greedy": {}, "sampled": {"do_sample": True, "top_p": 0.9, "temperature": 0.7}, "beam": {"num_beams": 3}}
    for name, options in ways.items():
        base = allocated()
        output = model.generate(**prompt, max_new_tokens=8, return_dict_in_generate=True, output_scores=True, **options)
        found[name] = [list(output.sequences.shape), allocated() - base]
        del output
    return found


@check
def text_pipeline():
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(32768)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=list(PROMPT))
    generate = transformers.pipeline("text-generation", model=load(), tokenizer=tokenizer, device=0)
    text = generate("w5 w6 w7", max_new_tokens=4)[0]["generated_text"]
    return [text.count("w"), allocated() - buffers(generate.model)]


@check
def offloading():
    model = load(n_layer=16, device_map="auto", max_memory={0: "200MiB", "cpu": "8GiB"})
    held = allocated() - buffers(model)
    output = model.generate(**{name: tensor.cuda() for name, tensor in PROMPT.items()}, max_new_tokens=3)
    offloaded = sum(parameter.numel() for parameter in model.parameters() if not parameter.is_cuda)
    return [offloaded * 4, held, list(output.shape)]


@check
def lora():
    adapters = LoraConfig(r=8, lora_alpha=8, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(load(), adapters).cuda()
    optimiser = torch.optim.AdamW(parameter for parameter in model.parameters() if parameter.requires_grad)
    model(PROMPT["input_ids"].cuda(), labels=PROMPT["input_ids"].cuda()).loss.backward()
    optimiser.step()
    return allocated() - buffers(model)


@check
def trainer():
    examples = [{"input_ids": [1] * 128, "labels": [1] * 128}] * 16
    arguments = TrainingArguments(
        "trained", max_steps=3, fp16=True, gradient_checkpointing=True, logging_steps=1, save_steps=3, report_to=[]
    )
    trainer = Trainer(load(), arguments, train_dataset=examples, eval_dataset=examples)
    steps = trainer.train().global_step
    held = allocated() - buffers(trainer.model)
    return [steps, held, "eval_loss" in trainer.evaluate(), [path.name for path in Path("trained").iterdir()]]


@check
def vision():
    model = torchvision.models.resnet18().cuda()
    loaded = allocated()
    model(torch.randn(4, 3, 224, 224, device="cuda")).sum().backward()
    found = [loaded, allocated() - loaded, peak()]
    features, regions = torch.randn(2, 490, 50, 50, device="cuda"), torch.rand(64, 5, device="cuda")
    before = allocated()
    pooled = torchvision.ops.ps_roi_pool(features.requires_grad_(), regions, 7)
    found.append(allocated() - before)
    pooled.sum().backward()
    return [*found, list(features.grad.shape)]
