"""Sampling against transformers' logits processors, and streamed text against the tokenizer's own decoding."""

import asyncio
import random

import pytest
import tokenizers
import torch
import transformers as hf
from llguidance import LLMatcher
from peft import get_peft_model

from peft_loraxs import AdapterBank
from peft_loraxs.inference.predictor import Predictor
from peft_loraxs.serving.detokenizer import Detokenizer, Vocabulary, create_grammar_tokenizer
from peft_loraxs.serving.engines import NonFiniteOutputError, Sampling, SequenceRequest, ServedAdapter
from peft_loraxs.serving.engines.sampling import SamplerState, adjust_logits, sample_tokens
from peft_loraxs.serving.engines.transformers_engine import TransformersEngine

from ..helpers import DEVICE, build_config, load_base


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.6}, {"top_k": 4, "top_p": 0.8}, {"min_p": 0.3}], ids=str)
def test_tokens_follow_the_filtered_distribution(settings):
    logits, count = torch.randn(1, 12), 6000
    warpers = {"top_k": hf.TopKLogitsWarper, "top_p": hf.TopPLogitsWarper, "min_p": hf.MinPLogitsWarper}
    expected = logits / 0.7
    for name, value in settings.items():
        expected = warpers[name](value)(None, expected)
    options = {"adapter": None, "prompt": [1], "max_tokens": 1, "stop_token_ids": []}
    samplings = (Sampling(temperature=0.7, seed=seed, **settings) for seed in range(count))
    tokens = sample_tokens(
        logits.repeat(count, 1), [SamplerState(SequenceRequest(sampling=x, **options)) for x in samplings]
    )
    frequencies = torch.tensor([token.id for token in tokens]).bincount(minlength=12) / count
    torch.testing.assert_close(frequencies, expected[0].softmax(0), atol=0.02, rtol=0)
    assert not frequencies[expected[0].isinf()].any()


def build_byte_fallback_tokenizer():
    pieces = ["<unk>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({x: i for i, x in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    core, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>")


@pytest.mark.parametrize("seed", range(20))
def test_streamed_text_keeps_spaces_and_characters_and_ends_at_a_stop_string(seed):
    generator, vocabulary = random.Random(seed), Vocabulary(build_byte_fallback_tokenizer())
    text = " " + "".join(generator.choices(["a", " a", "b", "é", "😀", "語"], k=12))
    token_ids, stop = vocabulary.tokenizer(text).input_ids, text[6:9]
    assert b"".join(map(vocabulary.get_token_bytes, token_ids)) == text.encode()
    for stops, expected in (([], text), ([stop], text.partition(stop)[0])):
        detokenizer = Detokenizer(vocabulary, stops, is_continuation=True)
        parts = [detokenizer.decode_token(token) for token in token_ids if not detokenizer.has_stopped]
        assert "".join(parts) + detokenizer.flush_text() == expected


def test_a_grammar_works_on_a_tokenizer_without_byte_tokens():
    pieces = ["<unk>", "</s>", "▁", "▁a", "a", "b", "ab"]
    core = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0))
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", eos_token="</s>")
    matcher, token_ids = LLMatcher(create_grammar_tokenizer(tokenizer, 7, [1]), 'start: "ab aab"'), []
    while not matcher.is_stopped():
        token_ids.append(next(index for index, bias in enumerate(matcher.compute_logit_bias()) if bias))
        assert matcher.consume_token(token_ids[-1])
    assert tokenizer.decode(token_ids) == "ab aab"


@pytest.mark.parametrize("seed", range(5))
def test_penalties_equal_those_of_transformers_and_of_openais_formula(seed):
    torch.manual_seed(seed)
    prompt, generated = torch.randint(0, 12, (2, 9)).tolist()
    sampling = Sampling(repetition_penalty=1.7, presence_penalty=0.6, frequency_penalty=-0.3, logit_bias={3: 2.0})
    state = SamplerState(
        SequenceRequest(adapter=None, prompt=prompt, sampling=sampling, max_tokens=20, stop_token_ids=[])
    )
    for token in generated:
        state.accept_token(token)
    logits = torch.randn(16)
    expected = hf.RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([prompt + generated]), logits[None].clone())[0]
    counts = torch.bincount(torch.tensor(generated), minlength=16)
    expected += 0.3 * counts - 0.6 * (counts > 0) + 2.0 * (torch.arange(16) == 3)
    adjust_logits((actual := logits.to(DEVICE))[None], [state])
    torch.testing.assert_close(actual.cpu(), expected)


def test_a_non_finite_adapter_changes_no_other_row_of_its_batches(tmp_path, llama_dir):
    bank = AdapterBank.create(tmp_path / "bank", get_peft_model(load_base(llama_dir), build_config()))
    bank.update(ann=0.3 * torch.randn(bank.vector_size), overflow=torch.full((bank.vector_size,), 3e38))
    predictor = Predictor.from_pretrained(bank)
    batch_sizes = []
    predictor.task.root.register_forward_hook(lambda _, inputs, output: batch_sizes.append(len(output.logits)))

    async def generate_together(names):
        async def collect_tokens(name):
            options = {"prompt": [5, 6, 7], "sampling": Sampling(temperature=0), "max_tokens": 5, "stop_token_ids": []}
            request = SequenceRequest(adapter=ServedAdapter(name, bank[name], 1), top_logprobs=0, **options)
            return [output.tokens[0].logprob async for output in engine.generate_tokens(request)]

        engine = TransformersEngine(predictor)
        results = asyncio.gather(*map(collect_tokens, names), return_exceptions=True)
        await asyncio.sleep(0)  # all requests are queued before the first step
        await engine.start()
        await results
        await engine.stop()
        return results.result()

    failure, actual = asyncio.run(generate_together(["overflow", "ann"]))
    assert 2 in batch_sizes
    assert isinstance(failure, NonFiniteOutputError)
    assert actual == pytest.approx(asyncio.run(generate_together(["ann"]))[0], abs=1e-4)
