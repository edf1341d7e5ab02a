import numpy as np
import pytest

from jaxopt_suite import io, pretrained
from tests.pretrained import folders


def load(folder, **options):
    folders.write_tokenizer(folder, **options)
    return pretrained.load_tokenizer(folder)


@pytest.mark.parametrize(("options", "text"), folders.CHATS)
def test_a_template_is_rendered_as_by_transformers(options, text, tmp_path):
    assert load(tmp_path, **options).chat("a") == text


def test_the_tokenizer_names_the_end_and_every_stop_token_is_kept(tmp_path):
    files = {"config.json": {"eos_token_id": 4, "bos_token_id": 0}}
    files["generation_config.json"] = {"eos_token_id": [2, 3]}
    found = load(tmp_path, eos_token="<|end|>", bos_token=None, files=files)
    assert (found.start_token, found.stop_token, found.stop_tokens) == (None, 3, (3, 2))
    assert not found.adds_start_token
    (tmp_path / "tokenizer_config.json").unlink()
    (tmp_path / "generation_config.json").unlink()
    found = pretrained.load_tokenizer(tmp_path)
    assert (found.start_token, found.stop_tokens) == (0, (4,))


def test_a_template_gets_variables_and_stays_in_its_sandbox(tmp_path):
    assert load(tmp_path, chat_template="{{ x }}").chat("a", x=3) == "3"
    with pytest.raises(Exception, match="unsafe"):
        load(tmp_path, chat_template="{{ messages.pop() }}").chat("a")


def encoded(tokenizer, *texts, **options):
    """Returns the prompt's words and each answer's, and whether the pair was cut."""
    pairs = io.PreferencePairs(*([x] for x in texts), None, None, [{}])
    found = pretrained.encode_pairs(tokenizer, pairs, **options)
    words = np.array(folders.VOCABULARY)[found.tokens[0]]
    first, second = (
        words[i, found.mask[0, i] & ~found.answer_mask[0, i]] for i in (0, 1)
    )
    assert first.tolist() == second.tolist()
    answers = (words[i, found.answer_mask[0, i]] for i in (0, 1))
    return (*map(" ".join, (first, *answers)), found.truncated[0])


def test_text_gets_its_start_and_its_end_and_is_cut_from_both_sides(tmp_path):
    plain, led = load(tmp_path), load(tmp_path, adds_start=True)
    texts = "a b c d", " a", " b c d</s>"
    assert encoded(plain, *texts) == ("a b c d", "a </s>", "b c d </s>", False)
    assert encoded(led, *texts, max_length=8) == (
        "<s> b c d",
        *encoded(led, *texts)[1:3],
        True,
    )
    assert encoded(led, *texts, max_length=4) == ("<s> d", "a </s>", "b c", True)
    assert encoded(plain, "", "a", "") == ("<s>", "a </s>", "</s>", False)
    assert encoded(plain, "a b", "x", " c") == ("a", "<unk> </s>", "b c </s>", False)


def test_a_chat_ends_with_the_stop_token_of_its_template(tmp_path):
    tokenizer = load(tmp_path, eos_token="<|end|>", adds_start=True)
    expected = "user a <|end|> assistant", "b c <|end|>", "d <|end|>", False
    roles = {"a": "user", "b c": "assistant", "d": "assistant"}
    chats = ([{"role": role, "content": x}] for x, role in roles.items())
    assert (
        encoded(tokenizer, *chats) == encoded(tokenizer, *roles, chat=True) == expected
    )
    with pytest.raises(ValueError, match=r"pair at index 0\. .* no chat template"):
        encoded(load(tmp_path, chat_template=None), *roles, chat=True)


def test_answers_continue_the_assistants_message_that_ends_a_prompt(tmp_path):
    ask, *said = ({"role": "assistant", "content": x} for x in ("a", "b", " c", " d"))
    prompt = [ask | {"role": "user"}, said[0]]
    found = encoded(load(tmp_path, eos_token="<|end|>"), prompt, said[1:2], said[2:])
    assert found == ("user a <|end|> assistant b", "c <|end|>", "d <|end|>", False)


@pytest.mark.parametrize(("options", "text", "expected"), folders.SPLITS)
def test_the_configs_set_spaces_and_add_tokens(options, text, expected, tmp_path):
    pieces = folders.write_llama_tokenizer(tmp_path, **options)
    found = pretrained.load_tokenizer(tmp_path).encode(text)
    assert [pieces[i] for i in found] == expected.split()


def test_a_declared_token_with_the_id_of_another_is_refused(tmp_path):
    with pytest.raises(ValueError, match="give <x> the id 3, not 11"):
        load(tmp_path, added_tokens_decoder={"3": {"content": "<x>"}})


def test_a_prompt_keeps_what_its_template_writes_only_before_an_answer(tmp_path):
    template = """{% for m in messages[1:] %}
        {{ messages[0].content if loop.last and m.role == 'user' }} {{ m.content }}
        {% endfor %}{{ '' if tools == [1] else 'd' }}"""
    system, user, yes, no = (
        {"role": role, "content": text}
        for role, text in zip(
            ["system", "user", *2 * ["assistant"]], "abcd", strict=True
        )
    )
    pairs = io.PreferencePairs(
        [[system, user]], [[yes]], [[no]], None, None, [{"tools": "[1]"}]
    )
    found = pretrained.encode_pairs(load(tmp_path, chat_template=template), pairs)
    words = np.array(folders.VOCABULARY)[found.tokens[0, 0]]
    assert words.tolist() == ["a", "b", "c", "</s>"]
    assert found.answer_mask[0, 0].tolist() == [False, False, True, True]
