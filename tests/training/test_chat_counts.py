import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from captiondb.pipeline.chat_counts import TokenCounter
from tests.pipeline.test_tokens import hugging_face
from tests.training.chat_models import tokenizer

pytestmark = pytest.mark.integration

PARTS = [" ", " ", " ", "  ", "\n", "\t", "a", "cat", "The", "'s", "12", ".", ",", "<image>"]
PARTS += ["<mask>", "<|im_end|>", "red cat", "\N{COMBINING ACUTE ACCENT}", "\N{DOG}", "\xa0", "é"]
TEXTS = st.lists(st.lists(st.sampled_from(PARTS), max_size=25).map("".join), min_size=1)


@pytest.fixture(
    scope="module",
    params=[
        "own",
        "with a space",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "FacebookAI/roberta-base",
        "google-t5/t5-small",
    ],
)
def words(request):
    found = hugging_face(request.param) if "/" in request.param else tokenizer()
    found.add_tokens(["red cat"] * (request.param == "with a space"))
    return found


@settings(max_examples=40)
@given(TEXTS, st.booleans())
def test_counts_are_the_tokenizers_own(words, texts, adds):
    expected = [len(words(text, add_special_tokens=adds)["input_ids"]) for text in texts]
    assert TokenCounter(words.backend_tokenizer)(texts, adds) == expected
