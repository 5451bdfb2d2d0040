import shutil

import pytest
from servers import KEY, TEMPLATE, Server

import regard
from helpers import change
from tiny_models import save_tiny


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A chat model with a window of 2,048 tokens, an embedder and a reranker."""
    root = tmp_path_factory.mktemp("served")
    save_tiny(root / "chat", "llama", sizes={"vocab_size": 402, "max_position_embeddings": 2048})
    special = {str(400 + at): {"content": x} for at, x in enumerate(["<|turn|>", "<|end|>"])}
    change(
        root / "chat/tokenizer_config.json",
        chat_template=TEMPLATE,
        added_tokens_decoder={key: each | {"special": True} for key, each in special.items()},
    )
    change(root / "chat/generation_config.json", eos_token_id=401)
    shutil.copytree(root / "chat", root / "plain")
    change(root / "plain/tokenizer_config.json", chat_template=None)
    save_tiny(root / "embedder", "bert", task="Model")
    save_tiny(root / "ranker", "bert", task="ForSequenceClassification", sizes={"num_labels": 1})
    return root


@pytest.fixture(scope="session")
def chat_model(folders):
    return regard.Model.load(folders / "chat")


@pytest.fixture(scope="session")
def server(folders):
    with Server(folders, "chat", "plain", "embedder", "ranker", "--api-key", KEY) as running:
        yield running
        assert running.stop() == (0, "")  # No failure was logged, and no prompt.


@pytest.fixture
def client(server):
    with server.client() as opened:
        yield opened
