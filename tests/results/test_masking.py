"""What counts as a secret, and what doesn't."""

import time
import timeit

import pytest

from memcases import masking
from memcases.masking import mask, masked, remember
from memcases.results.run import Gpu, Run

# Joined here, so that no scanner takes this file for a leak.
HUB_TOKEN = "hf" + "_" + "aB3" * 11


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(masking, "_remembered", set())


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("train.py --hf_token {} --lr 1", "hf_FAKE222"),
        ("train.py --token={} --lr 1", "abcdefg"),
        ("train.py --password '{}' --lr 1", "two words"),
        ("train.py --wandb-api-key {}", "abc"),
        ("env WANDB_API_KEY={} python", "FAKE444"),
        ("export MY_KEY={}", "FAKEENV666"),
        ("PGPASSWORD={} psql", "a&b,c"),
        ("+logger.api_key={} seed=1", "abcd"),
        ("postgres://me:{}@db/x", "FAKE333"),
        ("postgres://me:{}@db/x", "with/slash"),
        ("postgres://me:{}@db/x", "with@at"),
        ("git+https://{}@example.org/me/x@v1", "0123456789abcdef0123"),
        ("https://example.org/a?x=1&sig={}&y=2", "abcdef%3D"),
        ("https://example.org/a?X-Amz-Signature={}", "abcdef12"),
        ('{{"password": "{}", "user": "me"}}', r"a\"b"),
        (r'"{{\"apiKey\": \"{}\"}}"', "abcd"),
        ("aws_secret_access_key = {}\nregion = x", "abc/def"),
        ("password: {}\nuser: me", "swordfish"),
        ('os.environ["HF_TOKEN"] = "{}"', "abcd"),
        ('os.environ.setdefault("HF_TOKEN", "{}")', "abcd"),
        ('parser.add_argument("--api-key", type=str, default="{}")', "abcd"),
        ("Command '['login', '--token', '{}']' failed", "abcdefg"),
        ('api_key: str = "{}"', "abcd"),
        ('wandb.login(key="{}")', "0a1b2c3d" * 5),
        ('from_pretrained(name, token="{}").cuda()', "hf_FAKEARG222"),
        ('requests.get(url, auth=("me", "{}"))', "abcd"),
        ("curl -u me:{} example.org", "abcd"),
        ("Authorization: Bearer {}\nHost: x", "abcd"),
        ("{{'Authorization': 'Basic {}'}}", "bWU6eA=="),
        ("machine example.org login me password {}\n", "FAKE555"),
        ("machine example.org\n  login me\n  password {}\n", "FAKE555"),
        ("-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----", "MIIB\nAAAA=="),
        ('login("{}")', HUB_TOKEN),
    ],
)
def test_a_secret_is_masked_and_nothing_around_it(text, secret):
    assert mask(text.format(secret)) == text.format("***")
    assert mask(text.format("***")) == text.format("***")


@pytest.mark.parametrize(
    "text",
    [
        "--max_tokens 512 --tokenizer gpt2 --pad_token endoftext --instance_token sks --model_key resnet101",
        "--use_auth_token train.py --token --lr 1 --metric-key eval_top1_accuracy",
        'pad_token_id=0, eos_token="</s>", num_key_value_heads=8, token="[CLS]", EOS_TOKEN="endoftext"',
        'sorted(rows, key=lambda row: row[0]); {"key": "model.layers.0.self_attn.q_proj.weight"}',
        "token = logits.argmax(-1); next_token = tokens[0]; key = self.k_proj(x); key: Tensor",
        'load(name, token=args.hf_token, api_key=os.environ["KEY"], password=password, use_auth_token=True)',
        "if password == other: pass",
        "HF_TOKEN=$HF_TOKEN HF_TOKEN_PATH=/data/token PWD=/home/a1b2c3d4e5 TOKENIZERS_PARALLELISM=false",
        "http://localhost:8080/a@b git+ssh://git@example.org/me/x@v1 docker://torch:2.6@sha256:abc",
        '["HF_TOKEN", "HF_HOME"], forward_pass=efficient, ms_per_token: 12.5123, hf_hub_download, sk-learn',
        "The password is wrong. Invalid token: expired. KeyError: 'key'",
        '{"bos_token": "<|begin_of_text|>", "first_token": "Hello", "loss": 1.0}',
    ],
)
def test_ordinary_words_stay(text):
    assert mask(text) == text


def test_a_variables_value_is_masked_wherever_it_is(monkeypatch):
    monkeypatch.setenv("MY_KEY", "FAKEENV666")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:swordfish@db/x")
    monkeypatch.setenv("SORT_KEY", "accuracy")
    assert mask("got FAKEENV666 and swordfish for accuracy") == "got *** and *** for accuracy"


def test_a_remembered_argument_is_masked_wherever_it_is():
    remember(["train.py", "--password=it's two", "--api-key", "FAKE1234", "--name", "resnet50"])
    assert mask("it's two, FAKE1234, resnet50") == "***, ***, resnet50"


def test_a_secret_that_one_field_names_is_masked_in_the_others():
    run = Run("a", "b", "error", Gpu("none"), command=["--token", "FAKE1234"], error="refused FAKE1234")
    assert (masked(run).command, masked(run).error) == (["--token", "***"], "refused ***")


def test_a_password_that_is_one_of_our_words_leaves_the_result_readable():
    data = {"outcome": "completed", "command": ["--password", "completed"], "error": "refused completed"}
    assert masked(data) == {"outcome": "completed", "command": ["--password", "***"], "error": "refused ***"}


@pytest.mark.parametrize(
    "piece",
    ["a", " ", "\n", "key=", "key='", "--token ", "://a:", "://", "eyJ", "login ", "PRIVATE KEY----- ", "-u a:", "Aa"],
)
@pytest.mark.parametrize("start", ["key=", "PRIVATE KEY-----"])
def test_the_time_is_linear(start, piece):
    def seconds(size):
        text = start + piece * (size // len(piece))
        # timeit keeps gc off, whose pauses depend on what else this process holds.
        return timeit.timeit(lambda: mask(text), timer=time.process_time, number=1)

    assert seconds(1 << 17) < 24 * seconds(1 << 14) + 0.05
