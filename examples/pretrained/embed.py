"""Embeds sentences of any length with one compile, and saves the program for `serve.py`.

Needs the extra `hf`, and downloads 90 MB.
"""

import torch
import transformers

import mlirpipe

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
encoder = transformers.AutoModel.from_pretrained(NAME).eval()


def embed(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    states = encoder(ids, mask).last_hidden_state
    return torch.nn.functional.normalize((states * mask[..., None]).sum(1), dim=-1)


def tokens(*sentences: str) -> tuple[torch.Tensor, torch.Tensor]:
    batch = tokenizer(list(sentences), padding=True, truncation=True, return_tensors="pt")
    return batch.input_ids, batch.attention_mask


compiled = mlirpipe.compile(embed, tokens("Any example will do."), dynamic_shapes=True)

answers = "The kettle is in the cupboard.", "Trains to the coast leave every hour.", "It may rain."
question = "How do I get to the seaside?"
torch.testing.assert_close(compiled(*tokens(*answers)), embed(*tokens(*answers)))
similarity = compiled(*tokens(*answers)) @ compiled(*tokens(question))[0]
print(question, answers[similarity.argmax()])
print("Compiles:", len(mlirpipe.summaries()))

compiled.save("minilm.mlp")
tokenizer.backend_tokenizer.save("minilm-tokenizer.json")
