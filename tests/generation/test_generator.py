"""`generate` and `chat` against transformers, on one small model."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from scipy import stats
from small import (
    CONTEXT,
    VOCABULARY,
    llama,
    model_of,
    padded,
    prompt,
    same_logits,
    same_tokens,
    tokenizer,
)

import mlirpipe
from mlirpipe.errors import CompileError, InputError, OutOfRangeError
from mlirpipe.runtime.loop import session
from mlirpipe.runtime.loop.records import Stage

ENDLESS = {"eos_token_id": None}
HELLO = [{"role": "user", "content": "Hello, café"}]


@pytest.fixture
def model():
    return llama()[0]


@pytest.fixture
def generator():
    """With an empty cache."""
    return type(made := llama()[1])(made._saved, made._compilation)


@pytest.fixture
def passes(monkeypatch):
    """The rows and the columns of each pass of the model."""
    seen, start, iterate = [], session.Run.__init__, session.Run.__iter__

    def watched(run):
        operands, was_read = run._sessions[0].decoder._kept["operands"], False
        for stage in iterate(run):
            seen.extend([tuple(operands[2:4].tolist())] * was_read)
            was_read = stage == Stage.READ
            if stage in run.wanted:
                yield stage

    def pausing(run, *args):
        run.wanted = args[-1]
        start(run, *args[:-1], set(Stage))

    monkeypatch.setattr(session.Run, "__init__", pausing)
    monkeypatch.setattr(session.Run, "__iter__", watched)
    return seen


def test_one_program_with_no_fallback_serves_every_size(model, generator):
    assert len(generator._saved.programs) == 1 and not generator.summary.fallbacks
    assert model.config._attn_implementation == "sdpa"
    for rows, length in [(1, 1), (1, 2), (3, 1), (2, 17), (9, 70), (1, 300)]:
        same_logits(model, generator, prompt(length, rows), max_new_tokens=3)


def test_the_cache_grows_in_a_prompt_and_in_a_reply(model, generator):
    same_logits(model, generator, **padded(505, 40), max_new_tokens=12)
    same_logits(model, generator, prompt(1100), max_new_tokens=2)


@pytest.mark.parametrize("chunk", [1, 7, 256])
def test_padded_rows_read_in_chunks(model, generator, chunk):
    inputs = padded(3, 90, 1, 41, 41)
    want = model.generate(**inputs, max_new_tokens=6)
    assert generator.generate(**inputs, max_new_tokens=6, prefill_chunk_size=chunk).equal(want)


def test_padding_is_inferred_and_may_be_anywhere(model, generator):
    inputs = padded(4, 9)
    want = same_tokens(model, generator, inputs["input_ids"], max_new_tokens=5)
    moved = torch.cat([inputs["input_ids"].roll(-5, 1)[:1], inputs["input_ids"][1:]])
    got = generator.generate(torch.nn.functional.pad(moved, (2, 0)), max_new_tokens=5)
    assert got[:, -5:].equal(want[:, -5:]) and got[:, 2:-5].equal(moved)


def test_a_finished_row_leaves_the_batch(model, generator, passes):
    inputs = padded(6, 11, 2, 8)
    free = model.generate(**inputs, max_new_tokens=12, **ENDLESS)[:, 11:]
    ends = [free[1, 1].item(), free[3, 4].item()]
    want = same_tokens(model, generator, **inputs, max_new_tokens=12, eos_token_id=ends)
    lengths = (~torch.isin(free, torch.tensor(ends))).cumprod(1).sum(1) + 1
    assert passes[1:] == [((lengths > n).sum().item(), 1) for n in range(1, want.shape[1] - 11)]
    assert passes[-1][0] < 3


def test_a_shared_prefix_is_read_once(model, generator, passes):
    first = same_logits(model, generator, prompt(30), max_new_tokens=4)
    generator.generate(**padded(2, 3), max_new_tokens=2)
    for tokens, unread in [(torch.cat([first, prompt(5)], 1), 6), (first[:, :20], 1)]:
        passes.clear()
        same_logits(model, generator, tokens, attention_mask=tokens >= 0, max_new_tokens=3)
        assert passes == [(1, unread), (1, 1), (1, 1)]


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"max_length": 15},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.3, "no_repeat_ngram_size": 2},
        {"no_repeat_ngram_size": 1},
        {"eos_token_id": list(range(5, 150)), "min_new_tokens": 4},
        {"eos_token_id": list(range(5, 150)), "min_length": 12},
        {"suppress_tokens": list(range(100)), "begin_suppress_tokens": list(range(100, 200))},
        {"forced_eos_token_id": 9, "max_new_tokens": 4},
        {"generation_config": transformers.GenerationConfig(max_new_tokens=3, num_beams=1)},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
    ],
    ids=lambda keywords: "-".join(keywords),
)
def test_keywords(model, generator, keywords):
    same_tokens(model, generator, **padded(4, 9), **keywords)


def test_the_models_own_config_counts(model, generator, monkeypatch):
    monkeypatch.setitem(generator.generation_config, "forced_bos_token_id", 7)
    assert generator.generate(max_new_tokens=2)[0, :2].tolist() == [1, 7]
    monkeypatch.setitem(generator.generation_config, "num_beams", 4)
    with pytest.raises(InputError, match="num_beams=4"):
        generator.generate(prompt(3))
    same_tokens(model, generator, prompt(3), num_beams=1)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"top_k": 0, "temperature": 1.6},
        {"top_k": 7, "temperature": 0.6},
        {"top_k": None, "top_p": 0.6},
        {"top_k": 30, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 1.5},
        {"top_p": 0.0},
    ],
    ids=str,
)
def test_samples_follow_transformers_distribution(model, generator, keywords):
    tokens, count = prompt(2), 4000
    keywords |= {"do_sample": True, "return_dict_in_generate": True, "output_scores": True}
    (want,) = model.generate(tokens, max_new_tokens=1, **keywords).scores
    got = generator.generate(tokens, max_new_tokens=1, num_return_sequences=count, **keywords)
    torch.testing.assert_close(got.scores[0][:1], want, atol=1e-4, rtol=1e-4)
    expected = want[0].double().softmax(0) * count
    counts = got.sequences[:, -1].bincount(minlength=VOCABULARY).double()
    assert not counts[expected == 0].any()
    rare = expected < 5
    pairs = [torch.cat([x[~rare], x[rare].sum()[None] + 1]) for x in (counts, expected)]
    assert stats.chisquare(*pairs).pvalue > 1e-3


def test_draws_are_independent_and_a_seed_repeats_them(generator):
    def even(tokens, scores):
        return torch.zeros_like(scores)

    keywords = {"do_sample": True, "max_new_tokens": 60, "logits_processor": [even], **ENDLESS}
    tokens = prompt(1, 40)
    drawn = generator.generate(tokens, seed=5, **keywords)[:, 1:]
    for pairs in (drawn[1:] - drawn[:-1], drawn[:, 1:] - drawn[:, :-1]):
        assert stats.chisquare((pairs % VOCABULARY).flatten().bincount()).pvalue > 1e-3
    assert generator.generate(tokens, seed=5, **keywords)[:, 1:].equal(drawn)
    assert not generator.generate(tokens, seed=6, **keywords)[:, 1:].equal(drawn)
    runs = [(torch.manual_seed(n), generator.generate(tokens, **keywords))[1] for n in (1, 1, 2)]
    assert runs[0].equal(runs[1]) and not runs[0].equal(runs[2])


def test_processors_criteria_and_streamers_see_what_transformers_shows_them(model, generator):
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    def processor(tokens, scores):
        return scores.roll(tokens.shape[1], 1) * tokens[:, -2:-1]

    def criterion(tokens, scores):
        return (tokens != 0).sum(1) >= 10

    hooks = {
        "logits_processor": transformers.LogitsProcessorList([processor]),
        "stopping_criteria": transformers.StoppingCriteriaList([criterion]),
    }
    inputs, streams = padded(3, 7), (Streamer(), Streamer())
    for each, streamer in zip((model, generator), streams, strict=True):
        each.generate(**inputs, **hooks, streamer=streamer, repetition_penalty=1.2)
    assert streams[0] == streams[1] and len(streams[0]) == 9


def test_stop_strings(model, generator):
    words, inputs = tokenizer(), padded(5, 8)
    plain = {"suppress_tokens": [0, 1, 2, *range(97, VOCABULARY)], "max_new_tokens": 20}
    free = model.generate(**inputs, **plain)
    stops = [words.decode(free[0, 11:14]), words.decode(free[1, 15:17])]
    want = same_tokens(model, generator, **inputs, **plain, stop_strings=stops, tokenizer=words)
    assert want.shape[1] <= 17
    assert generator.generate(**inputs, **plain, stop_strings=stops).equal(want)


@pytest.mark.parametrize("keywords", [{}, {"do_sample": True, "top_k": 3, "seed": 3}], ids=str)
def test_guesses_spare_passes_and_change_no_token(generator, passes, keywords):
    def looping(tokens, scores):
        """Mostly repeats the text, as a model that rewrites one does."""
        if tokens.shape[1] % 23:
            scores[0, tokens[0, -12]] += 20
        return scores

    keywords = keywords | {"max_new_tokens": 70, "logits_processor": [looping], **ENDLESS}
    keywords |= {"repetition_penalty": 1.1, "return_dict_in_generate": True, "output_logits": True}
    want = generator.generate(tokens := prompt(12), **keywords)
    passes.clear()
    got = generator.generate(tokens, prompt_lookup_num_tokens=6, **keywords)
    assert got.sequences.equal(want.sequences)
    assert torch.stack(got.logits).equal(torch.stack(want.logits))
    assert len(passes) < 45 and max(columns for _, columns in passes[1:]) == 7


@pytest.mark.parametrize("quantize", [None, pytest.param("int4", marks=pytest.mark.slow)])
def test_neither_guesses_nor_a_cached_prompt_change_a_bit_of_the_logits(generator, quantize):
    if quantize:
        wide = model_of("llama", hidden_size=256, intermediate_size=2304)
        generator = mlirpipe.compile_generator(wide, quantize=quantize)

    def repeating(tokens, scores):
        return scores.index_fill(1, tokens[0, -20:-19], 1e4)

    keywords = {"max_new_tokens": 40, "logits_processor": [repeating], **ENDLESS}
    keywords |= {"return_dict_in_generate": True, "output_logits": True}
    for length in (100, 260):
        tokens = prompt(20).repeat(1, length // 20)
        alone, *others = (
            torch.stack(generator.generate(tokens, prompt_lookup_num_tokens=n, **keywords).logits)
            for n in (None, None, 30, 4)
        )
        assert all(alone.equal(each) for each in others)


def test_an_assistant_spares_passes_and_changes_no_token(model, generator, passes):
    similar = model_of("llama")
    similar.lm_head.weight.data += 0.04 * torch.randn_like(similar.lm_head.weight)
    want = model.generate(tokens := prompt(9), max_new_tokens=60, **ENDLESS)
    for assistant, most in [(llama()[1], 10), (similar, 45)]:
        passes.clear()
        got = generator.generate(tokens, max_new_tokens=60, assistant_model=assistant, **ENDLESS)
        assert got.equal(want) and len(passes) <= most
    assert len(passes) > 10
    ends = {"eos_token_id": want[0, 20].item(), "max_new_tokens": 60}
    assert generator.generate(tokens, assistant_model=similar, **ends).equal(
        model.generate(tokens, **ends)
    )


def test_a_chat_gives_transformers_text_and_reads_each_turn_once(model, generator, passes):
    words, messages = tokenizer(), list(HELLO)
    keywords = {"max_new_tokens": 9, "suppress_tokens": [0, 1, *range(97, VOCABULARY)]}
    for turn in range(10):
        inputs = words.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        new = model.generate(**inputs, **keywords)[0, inputs["input_ids"].shape[1] :]
        passes.clear()
        reply = "".join(generator.chat(messages, **keywords))
        assert reply == words.decode(new, skip_special_tokens=True)
        assert not turn or passes[0][1] < 30
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "More"}]


def test_a_character_of_two_tokens_comes_whole(generator):
    script = iter([*tokenizer().encode("é!"), 2])

    def scripted(tokens, scores):
        scores[0, next(script)] = 1e9
        return scores

    assert list(generator.complete("a", logits_processor=[scripted])) == ["é", "!"]


def test_streams_may_be_dropped_and_interleaved(generator, passes):
    keywords = {"max_new_tokens": 12, "suppress_tokens": [0, 1, 2, *range(97, VOCABULARY)]}
    want = [list(generator.complete(text, **keywords)) for text in ("one", "other")]
    passes.clear()
    next(generator.complete("dropped", **keywords))
    assert len(passes) == 1
    both = zip(*(generator.complete(text, **keywords) for text in ("one", "other")), strict=True)
    assert list(both) == list(zip(*want, strict=True))


def test_threads_share_a_generator(model, generator):
    prompts = [prompt(length) for length in range(3, 11)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(generator.generate, prompts))
    assert all(got.equal(model.generate(x)) for got, x in zip(results, prompts, strict=True))


def test_ctrl_c_stops_the_loop(model, generator, monkeypatch, request):
    # A shell's background job starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    runs, iterate = [], session.Run.__iter__

    def interrupted(run):
        runs.append(run)
        threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
        return iterate(run)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(session.Run, "__iter__", interrupted)
        generator.generate(prompt(3, 64), max_new_tokens=CONTEXT - 3, **ENDLESS)
    assert runs[0].tokens.shape[1] < CONTEXT
    same_logits(model, generator, prompt(4), max_new_tokens=3)


def test_the_context_may_be_filled_but_not_passed(model, generator):
    tokens = prompt(4).repeat(1, CONTEXT // 4)[:, :-3]
    for guesses in (None, 8):
        keywords = {"prompt_lookup_num_tokens": guesses, **ENDLESS}
        assert generator.generate(tokens, max_new_tokens=4, **keywords).shape[1] == CONTEXT + 1
        with pytest.raises(InputError, match=f"longer than the model's context of {CONTEXT}"):
            generator.generate(tokens, max_new_tokens=5, **keywords)
    with pytest.raises(InputError, match=f"has {CONTEXT + 1} tokens, and the model's context"):
        generator.generate(prompt(CONTEXT + 1))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_beams": 2}, "does not support num_beams=2"),
        ({"bad_words_ids": [[3]]}, "does not support bad_words_ids"),
        ({"inputs_embeds": torch.ones(1, 2, 3)}, "does not support inputs_embeds"),
        ({"max_new_token": 3}, "did you mean max_new_tokens"),
        ({"max_new_tokens": 0}, "max_new_tokens must be a whole number, at least 1"),
        ({"max_length": 2}, "the prompt has 3 tokens, and max_length is 2"),
        ({"do_sample": True, "temperature": 0}, "temperature must be a number, above 0"),
        ({"do_sample": True, "top_p": 1.5}, "top_p must be .* at most 1"),
        ({"num_return_sequences": 2}, "needs do_sample"),
        ({"eos_token_id": "end"}, "eos_token_id must be"),
        ({"attention_mask": [[1, 1]]}, "attention_mask must have the shape"),
        ({"attention_mask": [[0, 0, 0]]}, "row 0 of the prompts is all padding"),
        ({"input_ids": [3, 4]}, r"shape \[rows, tokens\]"),
        ({"input_ids": [[3, 4], [5]]}, "padded to one length"),
        ({"input_ids": [[3, -4]]}, "negative token"),
        ({"input_ids": [[3], [4]], "prompt_lookup_num_tokens": 3}, "one row at a time"),
        (
            {"logits_processor": [lambda tokens, scores: scores[0]]},
            "must return scores of the shape",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(generator, keywords, message):
    with pytest.raises(InputError, match=message):
        generator.generate(**{"input_ids": [[3, 4, 5]]} | keywords)


def test_a_call_that_fails_leaves_the_generator_usable(model, generator):
    tokens = prompt(6)
    with pytest.raises(OutOfRangeError, match="embedding of 211 rows"):
        generator.generate(torch.cat([tokens, torch.tensor([[VOCABULARY]])], 1))
    same_logits(model, generator, tokens, max_new_tokens=3)
    for value in (torch.nan, -torch.inf):
        with pytest.raises(mlirpipe.Error, match="no token can be chosen"):
            generator.generate(tokens, logits_processor=[lambda _, x, v=value: x * 0 + v])
    same_logits(model, generator, tokens, max_new_tokens=3)
    assert isinstance(generator.generate(tokens.numpy()), np.ndarray)


def test_a_model_that_cannot_be_compiled_says_why():
    with pytest.raises(InputError, match="must be from transformers"):
        mlirpipe.compile_generator(torch.nn.Linear(2, 2))
    with pytest.raises(InputError, match="a LlamaModel cannot generate"):
        mlirpipe.compile_generator(model_of("llama").model)
    with pytest.raises(CompileError, match="RwkvForCausalLM: it does not keep its past"):
        mlirpipe.compile_generator(model_of("rwkv"))


def test_kernels_and_the_profile_have_the_models_scopes(generator):
    assert any("model.layers.1.mlp.down_proj" in kernel.scopes for kernel in generator.kernels)
    profiles = generator.profile(prompt(20))
    first, later = (each.by_scope()["model.layers.0.mlp.down_proj"].flops for each in profiles)
    assert first == 20 * later and "A step of LlamaForCausalLM" in str(profiles)
