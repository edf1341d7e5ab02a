import numpy as np
import pytest
import torch
import transformers

from jaxopt_suite import io, pretrained
from tests.pretrained.hub import fetch
from tests.support import load_example

pytestmark = pytest.mark.oracles


def test_transformers_opens_a_tuned_merged_and_edited_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example, out = load_example("rl/chat_model"), tmp_path / "model"
    data = example.write_pairs(tmp_path / "chats.jsonl")
    ours = fetch(lambda name: example.run(name, data, out, True), example.NAME)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)

    pairs = io.read_preferences(data)
    chat = tokenizer.apply_chat_template(pairs.prompt[0] + pairs.chosen[0]).input_ids
    encoded = pretrained.encode_pairs(pretrained.load_tokenizer(out), pairs)
    assert encoded.tokens[0, 0, encoded.mask[0, 0]].tolist() == chat[:-1]  # less "\n"
    logits = theirs(torch.tensor([chat])).logits[0].detach().numpy()
    error = np.abs(logits - np.array(ours(chat))).max()
    print(f"The logits differ by {error:.1e} at most.")
    assert error < 1e-3

    prompt = tokenizer(example.FACT.prompt, return_tensors="pt")
    reply = theirs.generate(**prompt, max_new_tokens=1, do_sample=False)
    assert tokenizer.decode(reply[0, -1:]) == f" {example.FACT.target}"
