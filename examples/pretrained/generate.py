"""Answers questions with transformers' own `generate()`. Only the first ones wait for a compile.

Needs the extra `hf`, and downloads 270 MB.
"""

import sys

import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
model.compile(backend="mlirpipe", options={"freeze": True})

streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
for question in sys.argv[1:] or ["What is a compiler?", "Name a city.", "Why is the sky blue?"]:
    print(">", question)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model.generate(**prompt, max_new_tokens=48, do_sample=False, streamer=streamer)
