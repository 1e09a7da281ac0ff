"""Published models against transformers in f32, and a published adapter against PEFT."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from budwood import nn
from budwood.models import load_model, load_model_and_tokenizer
from budwood.models.adapters import build_adapter, load_for_model
from budwood.tensors import no_grad, tensor
from support.plain_models import cached_logits, new_cache

pytestmark = [pytest.mark.compare, pytest.mark.hub, pytest.mark.filterwarnings("ignore::UserWarning")]
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

MODELS = [
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
]
TEXT = """An apple grown from a pip is seldom like its parent, so growers do not sow the trees they want. They
cut a shoot from a tree that they trust, keep it cool and damp, and in late summer slip one of its buds under
the bark of a young rootstock. The root decides how tall the tree will grow and what soil it can bear; the bud
decides the fruit. By the next spring the two have knit together, and the stem above the bud is cut away.

Timing matters more than skill. If the bark will not lift, the stock is too dry, and a week of watering helps
more than a sharper knife. A practised worker sets about 250 buds in an hour, and expects nine in ten to take.
Those that fail turn brown within 3 weeks, which leaves time for a second try on the other side of the stem.

def survivors(buds: list[bool]) -> float:
    return sum(buds) / len(buds)

The same method serves for pears, plums, roses and citrus. In France it is called "greffe en écusson", after
the shield that the sliver of bark resembles, and it has changed little since Roman times. One old tree may
carry a dozen varieties, each ripening in its own week, all fed by the same roots."""


@pytest.fixture(scope="module", params=MODELS)
def pair(request):
    model, tokenizer = load_model_and_tokenizer(request.param)
    return (
        model,
        tokenizer,
        transformers.AutoModelForCausalLM.from_pretrained(model.folder, dtype=torch.float32),
    )


def log_probabilities(logits):
    return torch.as_tensor(logits).log_softmax(-1).numpy()


def peer_logits(peer, tokens):
    with torch.no_grad():
        return peer(torch.tensor([tokens])).logits[0]


def test_the_tokenizer(pair):
    model, tokenizer, _ = pair
    peer = transformers.AutoTokenizer.from_pretrained(model.folder)
    assert tokenizer.encode(TEXT) == peer.encode(TEXT)
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (peer.bos_token_id, peer.eos_token_id)
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(TEXT))).decode() == TEXT
    assert tokenizer.has_chat_template == bool(peer.chat_template)
    if peer.chat_template:
        chat = [{"role": "user", "content": "社区很好😊"}]
        assert (
            tokenizer.encode_chat(chat)
            == peer.apply_chat_template(chat, add_generation_prompt=True).input_ids
        )


def test_log_probabilities_over_256_tokens(pair):
    model, tokenizer, peer = pair
    tokens = tokenizer.encode(TEXT)[:256]
    assert len(tokens) == 256
    ours, theirs = (
        log_probabilities(cached_logits(model, tokens)),
        log_probabilities(peer_logits(peer, tokens)),
    )
    assert_allclose(ours, theirs, rtol=0, atol=2e-3)


def test_64_greedy_tokens(pair):
    model, tokenizer, peer = pair
    prompt, new, cache = tokenizer.encode(TEXT)[:12], [], new_cache(model)
    sequence = cache.sequence()
    with no_grad():
        while len(new) < 64:
            batch = nn.Batch([new[-1:] or prompt], sequences=[sequence])
            new.append(int(model.forward_step(batch, cache).numpy()[-1].argmax()))
            batch.commit()
    # If each token is the peer's choice after those before it, the peer's greedy run is this one.
    assert peer_logits(peer, prompt + new)[11:-1].argmax(-1).tolist() == new


def test_loss_and_adapter_gradients_on_unequal_rows(pair):
    frozen, tokenizer, peer = pair
    model, tokens = load_model(frozen.folder), tokenizer.encode(TEXT)
    layers = {path: layer for path, layer in model.adaptable().items() if "attn" in path or "mlp" in path}
    torch.manual_seed(0)
    adapted = peft.get_peft_model(
        peer, peft.LoraConfig(r=8, lora_alpha=16, target_modules=list(layers))
    ).eval()
    pairs = {}
    for path, layer in layers.items():
        layer.add_lora(8, 16)
        for name in ("lora_A", "lora_B"):
            theirs = torch.nn.init.normal_(getattr(peer.get_submodule(path), name).default.weight, std=0.02)
            ours = getattr(layer.lora, name)
            ours.detach().copy_(tensor(theirs.detach().numpy()))
            pairs[path, name] = ours, theirs

    rows = [tokens[:7], tokens[7:32], tokens[32:46]]
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, -100)
    # In f64, because for GPT-2 PyTorch's own f32 gradients are up to 1.2e-3 from the truth.
    logits = adapted.double()(input_ids=ids.clamp(min=0), attention_mask=ids >= 0).logits
    expected = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    expected.backward()
    adapted.unload().float()
    targets = [token for row in rows for token in row[1:]]
    loss = model.loss(nn.Batch([row[:-1] for row in rows]), tensor(targets)) / len(targets)
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    for name, (ours, theirs) in pairs.items():
        error = np.linalg.norm(ours.grad.numpy() - theirs.grad.numpy()) / theirs.grad.norm().item()
        assert_allclose(error, 0, atol=1e-3, err_msg=str(name))


def test_a_published_adapter(shared):
    folder = shared / "samples/lora/peft_gpt2"
    model, tokenizer = load_model_and_tokenizer("openai-community/gpt2")
    peer = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(model.folder), folder
    )
    tokens = tokenizer.encode(TEXT)[:64]
    logits = cached_logits(model, tokens, adapter=build_adapter(model, load_for_model(folder)))
    assert_allclose(logits, peer_logits(peer, tokens), rtol=0, atol=2e-3)
    assert np.abs(logits - cached_logits(model, tokens)).max() > 0.1
