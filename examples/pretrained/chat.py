"""Compiles a chat model once, saves it, and holds a chat of several turns from the file.

Needs the extra `hf`, and downloads 270 MB.
"""

import sys
import tempfile
from pathlib import Path

import mlirpipe

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "smol.mlp")
    mlirpipe.compile_generator("hf:HuggingFaceTB/SmolLM2-135M-Instruct", quantize="int8").save(path)
    llm, messages = mlirpipe.load(path), []

for question in sys.argv[1:] or ["What is a compiler?", "Name one."]:
    print(">", question)
    messages += [
        {"role": "user", "content": question},
        reply := {"role": "assistant", "content": ""},
    ]
    for text in llm.chat(messages[:-1], max_new_tokens=48):
        print(text, end="", flush=True)
        reply["content"] += text
    print()
